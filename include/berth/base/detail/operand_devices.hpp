// Run-time check that the operands of a launch are on its device.
//
// Kernels take raw pointers. So an array records its device here when it hands one out, and the
// next launch, GEMM, copy or collective on this thread compares the record with its own device.
#pragma once

#include <berth/base/detail/config.hpp>

namespace berth::detail {

class device;

struct operand_devices {
  const device* first = nullptr;
  const device* other = nullptr;  ///< any that differs from the first

  BERTH_SHARED static operand_devices& current() {
    thread_local operand_devices seen;
    return seen;
  }

  static void note(const device& place) {
    operand_devices& seen = current();
    if (seen.first == nullptr) seen.first = &place;
    if (seen.first != &place) seen.other = &place;
  }

  /// Called after a launch, and when an error cancels one.
  static void clear() { current() = {}; }
};

}  // namespace berth::detail
