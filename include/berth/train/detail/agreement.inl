// Comparing a text, and the devices' limits, over the ranks.
#pragma once

#include <berth/train/agreement.hpp>
#include <berth/train/detail/ranks.hpp>

namespace berth::detail {

/// The minimum and maximum over the ranks of a non-negative value.
inline std::pair<i64, i64> range_over_ranks(device& place, i64 value) {
  const auto least = combined_over_ranks(place, {value, -value}, collective_op::min);
  return {least[0], -least[1]};
}

BERTH_OUT_OF_LINE bool all_ranks_have(device& place, std::string_view text) {
  const auto [least, most] =
      range_over_ranks(place, static_cast<i64>(std::hash<std::string_view>()(text) / 2));
  return least == most;
}

BERTH_OUT_OF_LINE std::vector<plan_device> agree_on_devices(const std::vector<device*>& places,
                                                            const std::vector<std::size_t>& limits,
                                                            const std::string& setting) {
  std::vector<plan_device> devices = plan_devices_of(places, limits);
  const auto [least, most] = range_over_ranks(*places[0], std::ssize(devices));
  require(least == most, "the ranks have from ", least, " to ", most,
          " devices; give each the same number", setting.empty() ? "" : " with ", setting);
  std::vector<i64> bytes;
  bytes.reserve(devices.size() + 1);
  for (const plan_device& each : devices) bytes.push_back(static_cast<i64>(each.limit));
  bytes.push_back(static_cast<i64>(devices[0].host_limit));
  bytes = combined_over_ranks(*places[0], bytes, collective_op::min);
  for (std::size_t d = 0; d < devices.size(); ++d) {
    devices[d].limit = static_cast<std::size_t>(bytes[d]);
    devices[d].host_limit = static_cast<std::size_t>(bytes.back());
  }
  return devices;
}

}  // namespace berth::detail
