// Detects the use of a device after `fork`.
#pragma once

#include <berth/base/detail/config.hpp>

#include <pthread.h>

#include <atomic>

namespace berth::detail {

/// At least 1, and higher in a child of `fork` than in its parent. `getpid` would cost a system
/// call for each tensor.
BERTH_SHARED inline unsigned process_generation() {
  static std::atomic<unsigned> generation = 1;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

/// Remembers the process in which something was first used. A child of `fork` has none of that
/// process's threads, and the locks that they held stay locked.
class process_claim {
 public:
  /// Returns false if another process has claimed it.
  bool claim() {
    if (owner_.load(std::memory_order_relaxed) == 0) owner_ = process_generation();
    return !inherited();
  }

  bool inherited() const {
    const unsigned owner = owner_.load(std::memory_order_relaxed);
    return owner != 0 && owner != process_generation();
  }

 private:
  std::atomic<unsigned> owner_ = 0;
};

}  // namespace berth::detail
