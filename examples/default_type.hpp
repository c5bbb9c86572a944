// The element type that the training examples compute in, unless they are told another.
#pragma once

#include <berth/base/element.hpp>
#include <berth/tensor/binding.hpp>

namespace examples {

/// Tensor cores take bf16 only from sm_80 on. f16 needs a loss scale.
template <class... D>
berth::dtype default_type() {
  using berth::dtype;
  if constexpr ((berth::Cpu<D> && ...))
    return dtype::f32;
  else
    return ((berth::compute_capability<D>() < 80) || ...) ? dtype::f16 : dtype::bf16;
}

}  // namespace examples
