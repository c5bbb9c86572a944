// From a decoder's erased head to the public, typed losses.
#pragma once

#include <berth/models/objective.hpp>
#include <berth/tensor/detail/erased_device.hpp>

namespace berth::detail {

/// Returns `loss(hidden, head)` for a `tensor` and an `output_head` on the head's device. Throws if
/// `hidden` is on another.
template <class Loss>
tensor<float, erased_device> with_typed_head(const variable& hidden, const weight_data& head,
                                             float softcap, const Loss& loss) {
  const erased_device_scope scope(head.place());
  const auto in = [&]<class T>(T) -> tensor<float, erased_device> {
    return loss(
        access::make<T, erased_device>(hidden),
        output_head<T, erased_device>{access::typed<weight<T, erased_device>>(head), softcap});
  };
  if (hidden.value.type == dtype::bf16) return in(bf16{});
  return hidden.value.type == dtype::f16 ? in(f16{}) : in(float{});
}

}  // namespace berth::detail
