// The linear layer as one node of the graph.
#pragma once

#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/linear.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

/// The node's first input is x. If it is gated, the first two are the gate and `up`.
struct linear_backward {
  projection layer;
  saved x, gate, up;

  void operator()(const array& gradient, gradient_sink& inputs) {
    layer.start_backward(as_rows(gradient));
    if (*gate) return through_gate(inputs);
    layer.backward(inputs, 0, *x);
  }

  void through_gate(gradient_sink& inputs) {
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

BERTH_OUT_OF_LINE variable linear_variable(const variable& input, const linear_data& data,
                                           const array& keys, const variable* up) {
  const shape& extents = input.value.extents;
  node_inputs origins{input.origin, up != nullptr ? up->origin : nullptr};
  linear_backward pass{{{data}, extents, input.value.type, {keys}, origins}, {}, {}, {}};
  const array x = as_rows(input.value);
  shard_watch* const watch = shard_watch::current();
  require(watch == nullptr || !pass.layer.adapters().drops() || watch->axis_of(x) != -1,
          "linear: the adapter's dropout would give every part of a sharded input the same mask; "
          "call dropout on the sharded tensor, and give the layer no keys");
  const array y = allocate(x.place(), x.type, {x.extents[0], pass.layer.outputs()});
  if (up != nullptr) {
    require(up->value.extents == extents, "linear: the gate has shape ", extents,
            ", but what it gates has ", up->value.extents);
    pass.gate = x;
    pass.up = as_rows(up->value);
    gated_pass{x, *pass.up}.forward(pass.layer, {y});
  } else {
    pass.layer.forward({y}, x);
    if (pass.layer.needs_input()) pass.x = x;
  }
  if (watch != nullptr)
    watch->record_gemm(y, x, data.weight.packed ? array{} : transposed(data.weight.plain.value));
  return record("linear", reshaped(y, appended(leading(extents), {y.extents[1]})),
                std::move(origins), std::move(pass));
}

}  // namespace berth::detail
