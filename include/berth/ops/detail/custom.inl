// A custom op's autograd node, with checks of what its functions capture and return.
#pragma once

#include <berth/ops/custom.hpp>
#include <berth/tensor/detail/watched_call.hpp>

namespace berth::detail {

struct custom_node {
  custom_backward backward;
  std::vector<saved> kept{};
  memory_reads forward_reads{};

  BERTH_LAZY void operator()(const array& gradient, gradient_sink& inputs) const {
    std::vector<array> values;
    values.reserve(kept.size());
    for (const saved& each : kept) values.push_back(*each);
    const std::vector<array> gradients = checked_backward(as_dense(gradient), values);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const array& given = gradients[i];
      if (!inputs.wants(i) || !given) continue;
      require(given.extents == inputs.extents(i) && is_floating(given.type),
              "custom_op: backward returned ", given.type, " ", given.extents, " for input ", i,
              ", which has shape ", inputs.extents(i));
      inputs.add(i, given);
    }
  }

  /// Calls `backward`. Throws if both functions read a captured tensor that was overwritten in
  /// between.
  BERTH_LAZY std::vector<array> checked_backward(const array& gradient,
                                                 const std::vector<array>& values) const {
    memory_watch watch;
    std::vector<array> gradients = backward(gradient, values);
    for (const auto& [serial, read] : watch.take()) {
      const auto earlier = forward_reads.find(serial);
      require(earlier == forward_reads.end() || !earlier->second.overwritten(),
              "backward: a tensor of shape ", read.extents,
              " that a custom_op captures was overwritten after the forward pass had used it");
    }
    return gradients;
  }
};

BERTH_OUT_OF_LINE variable custom_variable(const std::function<variable()>& forward,
                                           custom_backward backward,
                                           const std::vector<variable>& inputs) {
  watched_call call = call_watched([&] {
    const recording_scope off(false);
    return forward();
  });
  custom_node pass{.backward = std::move(backward), .forward_reads = std::move(call.memory)};
  std::vector<std::shared_ptr<node>> origins;
  for (const variable& input : inputs) {
    pass.kept.emplace_back(input.value);
    origins.push_back(input.origin);
    if (input.origin) call.nodes.erase(input.origin->order);
  }
  if (!call.nodes.empty() && recording() && is_floating(call.result.value.type)) {
    const node& stray = *call.nodes.begin()->second;
    fail("custom_op: forward captures a tensor of shape ", stray.extents, " on ",
         stray.place->name(),
         " that needs a gradient and would get none; pass it as an input, or capture detach(x)");
  }
  return record("custom_op", std::move(call.result.value), std::move(origins), std::move(pass));
}

}  // namespace berth::detail
