// Device tags, and the names of devices such as `cuda:1`.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/base/error.hpp>

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace berth {

enum class device_kind : std::uint8_t { cpu, gpu };

/// Tags run from 0 to one below this.
inline constexpr int max_devices = 64;

/// The process's N-th CPU device: a thread pool with a share of the cores.
template <int N>
struct cpu {
  static constexpr device_kind kind = device_kind::cpu;
  static constexpr int ordinal = N;
};

/// The process's N-th GPU.
template <int N>
struct gpu {
  static constexpr device_kind kind = device_kind::gpu;
  static constexpr int ordinal = N;
};

namespace detail {
template <class D>
inline constexpr bool is_tag = false;
template <int N>
inline constexpr bool is_tag<cpu<N>> = N >= 0 && N < max_devices;
template <int N>
inline constexpr bool is_tag<gpu<N>> = N >= 0 && N < max_devices;
}  // namespace detail

/// `cpu<N>` or `gpu<N>`, with N below `max_devices`.
template <class D>
concept Device = detail::is_tag<D>;

/// What a tag is bound to, such as `cuda:1`.
struct device_id {
  device_kind kind = device_kind::cpu;
  int index = 0;

  friend bool operator==(const device_id&, const device_id&) = default;
};

/// `cpu:0` or `cuda:1`, as `parse_devices` reads it.
inline std::string to_string(device_id id) {
  return detail::text(id.kind == device_kind::cpu ? "cpu:" : "cuda:", id.index);
}

/// Bytes held by a device's tensors.
struct memory_stats {
  std::size_t in_use = 0;
  std::size_t peak = 0;
  std::size_t limit = std::numeric_limits<std::size_t>::max();
};

namespace detail {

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

}  // namespace detail
}  // namespace berth
