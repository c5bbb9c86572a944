// Runs a kernel on a device of either kind.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/gpu.hpp>

namespace berth::detail {

/// Queues `kernel` on the compute queue. A file compiles only the CPU kernels that it launches.
template <class Kernel>
void launch(device& target, const Kernel& kernel) {
  const grid size = kernel.extent();
  if (size.rows == 0 || (!Kernel::by_row && size.columns == 0)) return;
  if (target.is_cpu())
    run_on_cpu(static_cast<cpu_device&>(target), kernel);
  else
    run_on_gpu(target, Kernel::name, &kernel);
  lineage::current().launched();
}

}  // namespace berth::detail
