// SwiGLU or GeGLU, and the down projection of its product. The backward pass needs the gate, `up`
// and the product, but keeps only two of them.
#pragma once

#include <berth/detail/backend/kernels/layers.hpp>
#include <berth/nn/detail/projection.hpp>

namespace berth::detail {

/// Matrices of one shape, with dense rows.
struct gated_pass {
  array gate, up;
  /// The product takes the place of `up`, which must have the LoRA padding. That saves writing it
  /// again in the backward pass, but needs the range of bf16 or float.
  bool replaces_up = false;
  gate_curve curve{};

  BERTH_LAZY void forward(projection& down, const gradient_buffer& y) const {
    const array product = replaces_up ? up : down.allocate_input(gate.extents[0]);
    std::vector<array> dropped = down.adapters().allocate_dropped(product);
    multiply_gate(product, down.adapters().describe(dropped));
    down.forward(y, product, std::move(dropped));
    if (!replaces_up) down.release_input();
  }

  /// After `down.start_backward`. The results may be the gate and `up` themselves, or both absent.
  BERTH_LAZY void backward(projection& down, gradient_sink& inputs, const array& d_gate,
                           const array& d_up) const {
    if (replaces_up) down.parameter_gradients(inputs, up);
    // This holds the product's gradient, and then the product or its masked copy.
    const array scratch = allocate_like(gate);
    const bool again = !replaces_up && down.needs_input();
    const bool masks = again && d_gate && down.needs_only_dropped();
    const array product = again && !masks ? scratch : array{};
    const std::vector<array> dropped(masks ? 1 : 0, scratch);
    if (d_gate) {
      down.input_gradient({scratch});
      gate_gradients(scratch, d_gate, d_up, product, down.adapters().describe(dropped));
    } else if (again) {
      multiply_gate(product, {});
    }
    if (!replaces_up) down.parameter_gradients(inputs, product, dropped);
  }

  /// `product` and `dropped` are optional, and get the product again.
  BERTH_LAZY void gate_gradients(const array& dy, const array& d_gate, const array& d_up,
                                 const array& product, const dropped_copies& dropped) const {
    launch(gate.place(), swiglu_backward_kernel{.gate = gate.read_rows(),
                                                .up = up.read_rows(),
                                                .dy = dy.read_rows(),
                                                .d_gate = d_gate.write_rows(),
                                                .d_up = d_up.write_rows(),
                                                .y = product.write_rows(),
                                                .dropped = dropped,
                                                .up_is_y = replaces_up,
                                                .curve = curve,
                                                .size = size()});
  }

  grid size() const { return {gate.extents[0], gate.extents[1], 4}; }

  BERTH_LAZY void multiply_gate(const array& product, const dropped_copies& dropped) const {
    launch(gate.place(), swiglu_kernel{.gate = gate.read_rows(),
                                       .up = up.read_rows(),
                                       .y = product.write_rows(),
                                       .dropped = dropped,
                                       .replaces_up = replaces_up,
                                       .curve = curve,
                                       .size = size()});
  }
};

}  // namespace berth::detail
