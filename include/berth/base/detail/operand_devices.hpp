// The devices of the operands of the work that a thread is about to queue.
//
// A kernel holds bare pointers. So an array notes its device here when it hands one out, and the
// launch, GEMM, copy or collective that follows compares the notes with its own device.
#pragma once

#include <berth/base/detail/config.hpp>

namespace berth::detail {

class device;

struct operand_devices {
  const device* first = nullptr;
  const device* other = nullptr;  ///< any that differs from the first

  BERTH_SHARED static operand_devices& current() {
    thread_local operand_devices noted;
    return noted;
  }

  static void note(const device& place) {
    operand_devices& noted = current();
    if (noted.first == nullptr) noted.first = &place;
    if (noted.first != &place) noted.other = &place;
  }

  /// The work is queued, or an error has ended it.
  static void clear() { current() = {}; }
};

}  // namespace berth::detail
