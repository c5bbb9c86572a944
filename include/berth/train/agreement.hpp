// What the ranks of a job must agree on before they train.
#pragma once

#include <berth/parallel/plan.hpp>

namespace berth {

/// Whether every rank has given the same text, such as its settings and the fingerprints of its
/// files. Ranks on other machines may see other files under the same names. Waits for all ranks.
template <Device D>
bool same_on_all_ranks(std::string_view text) {
  return all_ranks_have(detail::device_for<D>(), text);
}

/// `plan_devices` with each device's smallest limit on any rank. Gradients are summed device by
/// device, so all ranks need the same plan. Throws if they differ in their number of devices.
template <Device... D>
std::vector<plan_device> agreed_devices(const std::vector<std::size_t>& limits = {}) {
  return agree_on_devices(std::vector{&detail::device_for<D>()...}, limits, "");
}

namespace detail {

BERTH_LAZY bool all_ranks_have(device& place, std::string_view text);

/// `setting` names the device list in an error, and may be empty.
BERTH_LAZY std::vector<plan_device> agree_on_devices(const std::vector<device*>& places,
                                                     const std::vector<std::size_t>& limits,
                                                     const std::string& setting);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/agreement.inl>
#endif
