// NVTX ranges for Nsight Systems. In a program without the CUDA back end they do nothing.
#pragma once

#include <berth/detail/backend/range.hpp>

#include <string>

namespace berth {

/// Switches all ranges on or off: the caller's, and berth's around each launch, GEMM and copy on a
/// GPU. They start off, unless the environment has BERTH_NVTX=1.
inline void enable_nvtx(bool enabled = true) { detail::profiler.enabled = enabled; }

/// A scoped NVTX range on this thread.
class nvtx_range {
 public:
  [[nodiscard]] explicit nvtx_range(const char* name) : range_(name) {}
  [[nodiscard]] explicit nvtx_range(const std::string& name) : range_(name.c_str()) {}

 private:
  detail::profiler_range range_;
};

}  // namespace berth
