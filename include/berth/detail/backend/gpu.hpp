// The CUDA back end, as plain C++ sees it. `berth/cuda.cuh` fills these tables before the program's
// globals are made, so code that only names a GPU compiles and links without CUDA.
#pragma once

#include <berth/detail/backend/gpu_device.hpp>
#include <berth/detail/backend/range.hpp>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace berth::detail {

struct gpu_launcher {
  void (*run)(gpu_device&, const void* kernel) = nullptr;
  std::string_view kernel{};  ///< tells the kernel's type from others
  std::string_view rival{};   ///< another type that has the same name, if there is one
};

struct gpu_backend {
  /// The number of visible cards. If it is 0, `why` tells the reason.
  int (*count)(std::string& why) = nullptr;
  std::unique_ptr<gpu_device> (*open)(int card, int ordinal) = nullptr;
  /// The card whose memory holds `address`, or nothing for host memory.
  std::optional<int> (*card_of)(const void* address) = nullptr;
  std::unordered_map<std::string_view, gpu_launcher> launchers;  ///< by kernel name
};

BERTH_SHARED inline gpu_backend& cuda_backend() {
  static immortal<gpu_backend> backend;
  return backend.value;
}

/// Gives the launches of `Kernel` to `run`. A clash of names is reported at the launch, since
/// nothing can catch an error before `main`.
template <class Kernel>
void add_launcher(void (*run)(gpu_device&, const void*)) {
  const std::string_view type = __PRETTY_FUNCTION__;
  gpu_launcher& entry = cuda_backend().launchers[Kernel::name];
  if (!entry.kernel.empty() && entry.kernel != type) entry.rival = entry.kernel;
  entry.run = run;
  entry.kernel = type;
}

[[gnu::noinline]] inline void run_on_gpu(device& target, const char* name, const void* kernel) {
  const auto found = cuda_backend().launchers.find(name);
  require<device_error>(
      found != cuda_backend().launchers.end(), "launch: the CUDA kernel '", name,
      "' is not in this program; link berth::cuda, or include <berth/cuda.cuh> in one .cu file");
  require<device_error>(found->second.rival.empty(), "launch: two CUDA kernels have the name '",
                        name, "'; see ", found->second.kernel, " and ", found->second.rival);
  const profiler_range range(name);
  found->second.run(static_cast<gpu_device&>(target), kernel);
}

}  // namespace berth::detail
