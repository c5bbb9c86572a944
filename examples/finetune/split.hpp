// Which blocks go on which device.
#pragma once

#include <berth/parallel/plan.hpp>

#include "job.hpp"

namespace finetune {

/// `berth::plan_devices` for the run's devices.
using device_lister = std::vector<berth::plan_device> (*)(const std::vector<std::size_t>& limits);

/// Sets `work.model.blocks` alike on all ranks, prints the plan, and enforces --max-memory. Throws
/// if the model does not fit.
template <class First>
void choose_split(job& work, berth::dtype type, device_lister list,
                  const std::vector<void (*)(std::size_t)>& set_limits);

}  // namespace finetune
