// How tags and devices are spelled in lists and in messages.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/base/device.hpp>

namespace berth::detail {

inline constexpr std::size_t device_kind_count = 2;

inline std::string tag_name(device_kind kind, int ordinal) {
  return text(kind == device_kind::cpu ? "cpu<" : "gpu<", ordinal, ">");
}

inline device_id parse_device(std::string_view name) {
  const auto colon = name.find(':');
  const auto kind = name.substr(0, colon);
  const int index = colon == std::string_view::npos ? 0 : natural_number(name.substr(colon + 1));
  require((kind == "cpu" || kind == "cuda") && index >= 0, "devices: '", name,
          "' is not a device; write cpu:N or cuda:N, separated by commas");
  require<device_error>(index < max_devices, "devices: there is no ", name,
                        "; the highest number is ", max_devices - 1);
  return {kind == "cpu" ? device_kind::cpu : device_kind::gpu, index};
}

}  // namespace berth::detail
