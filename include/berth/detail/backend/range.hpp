// Named ranges for a profiler. The CUDA back end supplies NVTX's calls, so this needs no CUDA.
#pragma once

#include <berth/base/detail/config.hpp>

#include <atomic>

namespace berth::detail {

struct range_hooks {
  std::atomic<bool> enabled = false;
  void (*push)(const char* name) = nullptr;
  void (*pop)() = nullptr;
};

BERTH_SHARED inline constinit range_hooks profiler;

/// While ranges are off, this costs one load.
class profiler_range {
 public:
  explicit profiler_range(const char* name)
      : open_(profiler.enabled.load(std::memory_order_relaxed) && profiler.push != nullptr) {
    if (open_) profiler.push(name);
  }
  profiler_range(const profiler_range&) = delete;
  profiler_range& operator=(const profiler_range&) = delete;

  ~profiler_range() {
    if (open_) profiler.pop();
  }

 private:
  bool open_;
};

}  // namespace berth::detail
