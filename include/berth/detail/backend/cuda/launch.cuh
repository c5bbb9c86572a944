// The only way that a CUDA kernel is launched.
#pragma once

#include <berth/detail/backend/cuda/device.cuh>

namespace berth::detail {

inline constexpr i64 max_blocks = 0x7FFFFFFF;

/// One-dimensional. With clusters, `blocks` is a multiple of `cluster`, which is at most 8.
struct launch_shape {
  i64 blocks = 1;
  int threads = 1;
  std::size_t shared_bytes = 0;  ///< dynamic; see `dynamic_shared`
  int cluster = 0;               ///< blocks in a cluster, or 0 for none; needs capability 90
};

/// Queues `kernel(arguments...)` on the compute stream.
template <class... Parameters, class... Arguments>
void launch_kernel(cuda_device& target, void (*kernel)(Parameters...), launch_shape shape,
                   const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  require(shape.blocks <= max_blocks, "launch: ", shape.blocks, " blocks are more than ",
          target.name(), " takes; split the tensor");
  if (shape.shared_bytes > 0)
    target.allow_shared_bytes(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = target.stream(stream_kind::compute);
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 0 ? 1 : 0;
  const cudaError_t status =
      target.gpu().attempt([&] { return cudaLaunchKernelEx(&config, kernel, arguments...); });
  // A file's kernels are registered by its static initializers, which may run after a user's.
  const bool unknown =
      status == cudaErrorInvalidDeviceFunction || status == cudaErrorInvalidResourceHandle;
  target.gpu().check(unknown ? "cudaLaunchKernelEx (if this is before main, make the tensor later)"
                             : "cudaLaunchKernelEx",
                     status);
}

/// Calls a device-wide algorithm of CUB on the compute stream, as `run(scratch, bytes, stream)`:
/// once to ask for `bytes`, and once with that much scratch memory from the device's pool.
template <class Run>
void call_cub(cuda_device& target, const char* name, Run run) {
  cudaStream_t stream = target.stream(stream_kind::compute);
  std::size_t bytes = 0;
  target.gpu().call(name, [&] { return run(nullptr, bytes, stream); });
  const allocation scratch = target.allocate(bytes, stream_kind::compute);
  const cudaError_t status = target.gpu().attempt([&] { return run(scratch.data, bytes, stream); });
  target.deallocate(scratch, {});
  target.gpu().check(name, status);
}

/// Whether the GPU has `capability`, and the code of `kernel` that it would run was compiled with
/// `__CUDA_ARCH__` at least ten times that. A new GPU may be running an old GPU's PTX.
template <class... Parameters>
bool compiled_for(cuda_device& target, void (*kernel)(Parameters...), int capability) {
  return target.capability() >= capability &&
         target.capability_of(reinterpret_cast<const void*>(kernel)) >= capability;
}

alignas(16) extern __shared__ unsigned char dynamic_shared_bytes[];

/// The block's `launch_shape::shared_bytes`.
template <class T>
__device__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace berth::detail
