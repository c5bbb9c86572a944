// The node of activation checkpointing, which runs a part again.
#pragma once

#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/tensor/detail/watched_call.hpp>

namespace berth::detail {

/// The node's first input is x. The others are the computed tensors that the part captured, whose
/// own backward functions must run once, after all that use them.
struct recompute_backward {
  std::function<variable(const variable&)> part;
  std::function<array()> x;
  std::map<u64, std::size_t> input_of{};  ///< by a node's order
  std::vector<u64> captured{};            ///< the orders of what it used, leaves too
  memory_reads memory{};
  pass_context first = pass_context::current();  ///< its pointers may dangle by the second run
  std::shared_ptr<router_tally> routers =
      first.routers != nullptr ? first.routers->shared_from_this() : nullptr;

  BERTH_LAZY void operator()(array gradient, gradient_sink& inputs) const {
    for (const auto& [serial, read] : memory) {
      require(!read.overwritten(), "backward: a tensor of shape ", read.extents,
              " was overwritten after a recomputed part had used it; call backward before the "
              "optimizer's step");
    }
    const node* stop = inputs.boundary();
    require(stop == nullptr || !stop->leaf ||
                std::find(captured.begin(), captured.end(), stop->order) == captured.end(),
            "backward: the boundary is a leaf that a recomputed part captures; pass it to the part "
            "as its input, or read its grad()");
    variable start;
    watched_call again = call_watched([&] {
      start = inputs.wants(0) ? make_leaf(x()) : variable(x());
      const recording_scope on(true);
      pass_context& now = pass_context::current();
      const scoped_value as_before(now, {.adapters = first.adapters,
                                         .last_stage = now.last_stage,
                                         .run = checkpoint_run::second,
                                         .micro_batch = now.micro_batch,
                                         .attention = first.attention,
                                         .tile_tokens = first.tile_tokens,
                                         .routers = routers.get()});
      return part(start);
    });
    for (const u64 order : captured) {
      require(again.nodes.contains(order),
              "backward: a recomputed part no longer uses a trained tensor that it used in the "
              "forward pass; replace it only after backward, or let the part capture a copy");
    }
    const auto end = std::exchange(again.result, {}).origin;
    pending_gradients pending;
    add_pending(pending, end, std::move(gradient), start.origin.get());
    if (array arrived = propagate_pending(pending, start.origin.get(), again.start))
      inputs.add(0, std::move(arrived));
    for (auto& [order, reached] : pending) {
      require(input_of.contains(order), "backward: a recomputed part now uses a result of '",
              reached.first->name, "' that it did not use in the forward pass");
      inputs.add(input_of.at(order), std::move(reached.second));
    }
  }
};

BERTH_OUT_OF_LINE variable recomputed(const std::function<variable(const variable&)>& part,
                                      const variable& x, const std::function<array()>& kept) {
  const final_gemm apart;  // the part's layers are not among those of a block around it
  if (!recording()) return part(x);
  tensor_use_hook::notify(x.origin);
  // The part's uses of its argument are not captures, so that gets a node of its own.
  watched_call first = call_watched([&] {
    const recording_scope off(false);
    checkpoint_run& run = pass_context::current().run;
    const scoped_value watched(run, std::max(run, checkpoint_run::first));
    return part({x.value, x.origin ? std::make_shared<node>("recompute", x.value) : nullptr});
  });
  // The part's own parameters need a backward pass even if its input does not.
  auto origin = std::make_shared<node>("recompute", first.result.value);
  recompute_backward pass{.part = part, .x = kept, .memory = std::move(first.memory)};
  if (!kept) pass.x = [own = saved(x.value)] { return *own; };
  origin->inputs = {x.origin};
  register_uses(origin->uses, origin->inputs);
  for (const auto& [order, used] : first.nodes) {
    pass.captured.push_back(order);
    if (used->leaf) {
      origin->uses.emplace_back(used);
    } else {
      pass.input_of[order] = origin->inputs.size();
      origin->inputs.push_back(used);
    }
  }
  origin->backward = std::move(pass);
  return {std::move(first.result.value), std::move(origin)};
}

}  // namespace berth::detail
