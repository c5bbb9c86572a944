// The CUDA back end, as plain C++ sees it. `berth/cuda.cuh` fills these tables when the program
// starts, so code that only names a GPU compiles and links without CUDA.
#pragma once

#include <berth/backend/gpu_device.hpp>
#include <berth/backend/range.hpp>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace berth::detail {

struct gpu_backend {
  /// The number of visible cards. If it is 0, `why` tells the reason.
  int (*count)(std::string& why) = nullptr;
  std::unique_ptr<gpu_device> (*open)(int card, int ordinal) = nullptr;
  /// The card whose memory holds `address`, or nothing for host memory.
  std::optional<int> (*card_of)(const void* address) = nullptr;
  /// By kernel name. The second argument points to the kernel.
  std::unordered_map<std::string_view, void (*)(gpu_device&, const void*)> launchers;
};

BERTH_SHARED inline gpu_backend& cuda_backend() {
  static immortal<gpu_backend> backend;
  return backend.value;
}

[[gnu::noinline]] inline void run_on_gpu(device& target, const char* name, const void* kernel) {
  const auto found = cuda_backend().launchers.find(name);
  require<device_error>(
      found != cuda_backend().launchers.end(), "launch: the CUDA kernel '", name,
      "' is not in this program; link berth::cuda, or include <berth/cuda.cuh> in one .cu file");
  const profiler_range range(name);
  found->second(static_cast<gpu_device&>(target), kernel);
}

}  // namespace berth::detail
