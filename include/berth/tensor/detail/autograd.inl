// Starting a backward pass.
#pragma once

#include <berth/tensor/autograd.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array start_backward(const variable& root, array gradient, const variable& stop) {
  require(root.origin != nullptr,
          "backward: the tensor depends on nothing trainable, or was computed under no_grad");
  require(!stop || stop.origin != nullptr,
          "backward: the boundary needs no gradient; make it with trainable(...)");
  if (!gradient) {
    require(root.value.elements() == 1, "backward: the loss has shape ", root.value.extents,
            "; reduce it to one element, or give its gradient");
    gradient = filled(root.value.place(), root.value.type, root.value.extents, 1.0F);
  }
  require(gradient.extents == root.value.extents, "backward: the gradient has shape ",
          gradient.extents, ", but the tensor has ", root.value.extents);
  const array arrived = propagate(root.origin, std::move(gradient), stop.origin.get());
  return arrived || !stop ? as_dense(arrived)
                          : filled(stop.value.place(), stop.value.type, stop.value.extents, 0.0F);
}

}  // namespace berth::detail
