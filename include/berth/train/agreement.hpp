// What the ranks of a job must agree on before they train.
#pragma once

#include <berth/train/detail/agreement.hpp>

namespace berth {

/// Whether every rank has given the same text, such as its settings and the fingerprints of its
/// files. Ranks on other machines may see other files under the same names. Waits for all ranks.
template <Device D>
bool same_on_all_ranks(std::string_view text) {
  return detail::all_ranks_have(detail::device_for<D>(), text);
}

/// `plan_devices`, with the least that any rank has on each device. Gradients are summed device by
/// device, so all ranks need the same plan. Throws if they differ in their number of devices.
template <Device... D>
std::vector<plan_device> agreed_devices(const std::vector<std::size_t>& limits = {}) {
  return detail::agree_on_devices({&detail::device_for<D>()...}, limits, "");
}

}  // namespace berth
