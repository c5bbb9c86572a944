// Maps tags to devices, and run-time device lists to tags. binding.inl has the definitions.
#pragma once

#include <berth/detail/backend/gpu_device.hpp>

#include <functional>
#include <string_view>
#include <vector>

namespace berth::detail {

BERTH_LAZY device& cpu_numbered(int ordinal);

BERTH_LAZY device& gpu_numbered(int ordinal);

/// The device that the tag `D` is bound to. Opens it on first use.
template <Device D>
device& device_for() {
  if constexpr (D::kind == device_kind::cpu)
    return cpu_numbered(D::ordinal);
  else
    return gpu_numbered(D::ordinal);
}

template <Device D>
  requires(D::kind == device_kind::gpu)
gpu_device& gpu_of() {
  return static_cast<gpu_device&>(device_for<D>());
}

/// Binds a list of 1 to `most` devices of one kind, and returns them.
BERTH_LAZY std::vector<device_id> bind_one_kind(std::string_view list, std::size_t most);

template <template <int> class Tag, int Most, int... Ordinals, class Visitor>
decltype(auto) visit_tags(std::size_t count, Visitor& visitor) {
  constexpr int have = sizeof...(Ordinals);
  if constexpr (have < Most) {
    if (count > have) return visit_tags<Tag, Most, Ordinals..., have>(count, visitor);
  }
  return visitor(Tag<Ordinals>{}...);
}

}  // namespace berth::detail
