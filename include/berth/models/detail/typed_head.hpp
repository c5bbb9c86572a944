// From a decoder's erased head to the public, typed losses.
#pragma once

#include <berth/models/objective.hpp>
#include <berth/tensor/detail/stand_in.hpp>

namespace berth::detail {

/// Returns `loss(hidden, head)` for a `tensor` and an `output_head` on the head's device. Throws if
/// `hidden` is on another.
template <class Loss>
tensor<float, stand_in> with_typed_head(const variable& hidden, const weight_data& head,
                                        float softcap, const Loss& loss) {
  const standing_in scope(head.place());
  const auto in = [&]<class T>(T) -> tensor<float, stand_in> {
    return loss(access::make<T, stand_in>(hidden),
                output_head<T, stand_in>{access::typed<weight<T, stand_in>>(head), softcap});
  };
  if (hidden.value.type == dtype::bf16) return in(bf16{});
  return hidden.value.type == dtype::f16 ? in(f16{}) : in(float{});
}

}  // namespace berth::detail
