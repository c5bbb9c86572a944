// The ranks' agreement, with the devices erased.
#pragma once

#include <berth/parallel/plan.hpp>

namespace berth::detail {

bool all_ranks_have(device& place, std::string_view text);

/// `setting` is the caller's name for what lists the devices, if it has one.
std::vector<plan_device> agree_on_devices(const std::vector<device*>& places,
                                          const std::vector<std::size_t>& limits,
                                          const std::string& setting);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/train/detail/agreement.inl>
#endif
