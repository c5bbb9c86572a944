// Runs a kernel on any device.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>

namespace berth::detail {

/// Queues `kernel` on the compute queue. Throws if an operand is on another device. A file
/// compiles only the CPU kernels that it launches.
template <class Kernel>
void launch(device& target, const Kernel& kernel) {
  target.check_operands(Kernel::name);
  const grid size = kernel.extent();
  if (size.rows == 0 || (!Kernel::by_row && size.columns == 0)) return;
  target.backend().launch(target, {.key = key_of<Kernel>(),
                                   .name = Kernel::name,
                                   .kernel = &kernel,
                                   .host_loop = run_on_cpu<Kernel>});
  lineage::current().launched();
}

}  // namespace berth::detail
