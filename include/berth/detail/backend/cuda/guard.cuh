// The device guard: every CUDA call is made with its GPU current, and its status is checked.
#pragma once

#include <berth/base/error.hpp>

#include <cuda.h>
#include <cuda_runtime.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace berth::detail {

/// A driver API function, or null. Linking libcuda would stop a program starting without a driver.
template <class Function>
Function* driver_function(const char* name) noexcept {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  const auto status = cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
  if (status != cudaSuccess) cudaGetLastError();
  return reinterpret_cast<Function*>(address);
}

inline bool has_context(int gpu) noexcept {
  static const auto state =
      driver_function<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  unsigned flags = 0;
  int active = 0;
  return state != nullptr && state(gpu, &flags, &active) == CUDA_SUCCESS && active != 0;
}

inline int count_gpus(std::string& why) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  why = status == cudaErrorInsufficientDriver
            ? "the NVIDIA driver is missing, or older than this program's CUDA"
            : cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status);
  return 0;
}

/// The GPU that holds `address`. Asks the driver, as the runtime may create a context to answer.
inline std::optional<int> gpu_holding(const void* address) {
  static const auto query =
      driver_function<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
  unsigned kind = 0;
  int gpu = 0;
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* values[] = {&kind, &gpu};
  const bool known =
      query != nullptr &&
      query(2, names, values, reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS;
  return known && kind == CU_MEMORYTYPE_DEVICE ? std::optional(gpu) : std::nullopt;
}

/// Makes a GPU current for a scope.
class gpu_guard {
 public:
  explicit gpu_guard(int gpu) noexcept : status_(cudaGetDevice(&previous_)) {
    if (status_ != cudaSuccess || previous_ == gpu) return;
    status_ = cudaSetDevice(gpu);
    switched_ = status_ == cudaSuccess;
  }
  gpu_guard(const gpu_guard&) = delete;
  gpu_guard& operator=(const gpu_guard&) = delete;

  // Restores only a GPU with a context: threads start on GPU 0, and cudaSetDevice would create one.
  ~gpu_guard() {
    if (switched_ && has_context(previous_)) cudaSetDevice(previous_);
  }

  cudaError_t status() const { return status_; }

 private:
  int previous_ = 0;
  cudaError_t status_;
  bool switched_ = false;
};

/// A physical GPU, with the name of the device that uses it for error messages.
class cuda_gpu {
 public:
  cuda_gpu(int index, std::string name) : index_(index), name_(std::move(name)) {}

  int index() const { return index_; }
  const std::string& name() const { return name_; }

  /// Calls `work` with this GPU current, and returns its status. Clears the last CUDA error.
  template <class Work>
  cudaError_t attempt(Work work) const {
    const gpu_guard guard(index_);
    const cudaError_t status = guard.status() == cudaSuccess ? work() : guard.status();
    if (status != cudaSuccess) cudaGetLastError();
    return status;
  }

  /// Like `attempt`, but a failure throws, with `what` in the message.
  template <class Work>
  void call(const char* what, Work work) const {
    check(what, attempt(work));
  }

  void check(const char* what, cudaError_t status) const {
    if (status == cudaSuccess) return;
    if (status == cudaErrorMemoryAllocation)
      fail<out_of_memory>(name_, " is out of memory in ", what);
    fail<device_error>(what, " failed on ", name_, ": ", cudaGetErrorString(status), " (",
                       cudaGetErrorName(status), ")");
  }

 private:
  int index_;
  std::string name_;
};

/// A deleter that makes the handle's GPU current. It ignores failure, which is usual at exit.
template <auto Destroy>
struct destroy_on_gpu {
  int gpu = 0;

  template <class Handle>
  void operator()(Handle handle) const noexcept {
    const gpu_guard guard(gpu);
    if (guard.status() != cudaSuccess || static_cast<int>(Destroy(handle)) != 0) cudaGetLastError();
  }
};

template <class Handle, auto Destroy>
using owned = std::unique_ptr<std::remove_pointer_t<Handle>, destroy_on_gpu<Destroy>>;

using owned_stream = owned<cudaStream_t, cudaStreamDestroy>;
using owned_event = owned<cudaEvent_t, cudaEventDestroy>;
using pinned_memory = owned<char*, cudaFreeHost>;

/// A stream that does not synchronize with the default stream.
inline owned_stream make_stream(const cuda_gpu& gpu) {
  cudaStream_t stream = nullptr;
  gpu.call("cudaStreamCreate",
           [&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
  return {stream, {gpu.index()}};
}

/// Pinned host memory, mapped on every GPU at the host's own address.
inline pinned_memory make_pinned(const cuda_gpu& gpu, std::size_t bytes) {
  void* data = nullptr;
  gpu.call("cudaHostAlloc (pinned host memory)", [&] {
    return cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  });
  return {static_cast<char*>(data), {gpu.index()}};
}

}  // namespace berth::detail
