// The linear layer as one node of the graph.
#pragma once

#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/linear.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

/// Allocates the result for the rows `x`, and follows the sharded axis within `on_each`.
inline array linear_result(const projection& layer, const linear_data& data, const array& x) {
  array y = allocate(x.place(), x.type, {x.extents[0], layer.outputs()});
  shard_watch* const watch = shard_watch::current();
  if (watch == nullptr) return y;
  require(!layer.adapters().drops() || watch->axis_of(x) != -1,
          "linear: the adapter's dropout would give every part of a sharded input the same mask; "
          "call dropout on the sharded tensor, and give the layer no keys");
  watch->record_gemm(y, x, data.weight.packed ? array{} : transposed(data.weight.plain.value));
  return y;
}

BERTH_OUT_OF_LINE variable linear_variable(const variable& input, const linear_data& data,
                                           const array& keys) {
  const shape& extents = input.value.extents;
  node_inputs origins{input.origin};
  projection layer({data}, extents, input.value.type, {keys}, origins);
  const array x = as_rows(input.value);
  const array y = linear_result(layer, data, x);
  layer.forward({y}, x);
  const saved kept(layer.needs_input() ? x : array{});
  return record("linear", reshaped(y, appended(leading(extents), {y.extents[1]})),
                std::move(origins),
                [layer = std::move(layer), kept](const array& dy, gradient_sink& inputs) mutable {
                  layer.start_backward(as_rows(dy));
                  layer.backward(inputs, 0, *kept);
                });
}

/// The node's first inputs are the gate and `up`.
struct gated_linear_backward {
  projection layer;
  saved gate, up;

  BERTH_LAZY void operator()(const array& dy, gradient_sink& inputs) {
    layer.start_backward(as_rows(dy));
    const gated_pass pass{gate.take(), up.take()};
    if (!inputs.wants(0) && !inputs.wants(1)) return pass.backward(layer, inputs, {}, {});
    std::array gradients{pass.gate.exclusive() ? pass.gate : allocate_like(pass.gate),
                         pass.up.exclusive() ? pass.up : allocate_like(pass.up)};
    pass.backward(layer, inputs, gradients[0], gradients[1]);
    for (std::size_t i = 0; i < 2; ++i) {
      if (inputs.wants(i)) inputs.add(i, reshaped(gradients[i], inputs.extents(i)));
    }
  }
};

BERTH_OUT_OF_LINE variable gated_linear_variable(const variable& gate, const variable& up,
                                                 const linear_data& data, const array& keys) {
  const shape& extents = gate.value.extents;
  node_inputs origins{gate.origin, up.origin};
  projection layer({data}, extents, gate.value.type, {keys}, origins);
  require(up.value.extents == extents, "linear: the gate has shape ", extents,
          ", but what it gates has ", up.value.extents);
  const gated_pass pass{as_rows(gate.value), as_rows(up.value)};
  const array y = linear_result(layer, data, pass.gate);
  pass.forward(layer, {y});
  return record("linear", reshaped(y, appended(leading(extents), {y.extents[1]})),
                std::move(origins), gated_linear_backward{std::move(layer), pass.gate, pass.up});
}

}  // namespace berth::detail
