// The element type that a training program computes in.
#pragma once

#include <berth/base/element.hpp>
#include <berth/tensor/binding.hpp>

#include <optional>

namespace berth {

/// f32 on CPUs. On GPUs bf16, or f16 if a GPU is older than sm_80, whose tensor cores lack bf16.
template <Device... D>
dtype default_type() {
  if constexpr ((Cpu<D> && ...))
    return dtype::f32;
  else
    return ((compute_capability<D>() < 80) || ...) ? dtype::f16 : dtype::bf16;
}

/// `with_devices` that also chooses the element type: it returns `visitor(T{}, devices...)`, where
/// `T` is float, bf16 or f16. Without a `type`, that is the devices' `default_type`.
template <int Most = 8, class Visitor>
decltype(auto) with_type_and_devices(std::optional<dtype> type, std::string_view list,
                                     Visitor visitor) {
  return with_devices<Most>(list, [&]<class... D>(D... devices) -> decltype(auto) {
    const dtype chosen = type ? *type : default_type<D...>();
    if (chosen == dtype::bf16) return visitor(bf16{}, devices...);
    if (chosen == dtype::f16) return visitor(f16{}, devices...);
    detail::require(chosen == dtype::f32, "with_type_and_devices: ", chosen,
                    " is not f32, bf16 or f16");
    return visitor(float{}, devices...);
  });
}

}  // namespace berth
