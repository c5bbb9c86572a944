// Stream-ordered memory from cudaMalloc, for GPUs without memory pools, such as fractional vGPUs.
#pragma once

#include <berth/detail/backend/cuda/stream.cuh>

#include <map>
#include <unordered_map>

namespace berth::detail {

/// cudaFree waits for the GPU, so freed blocks are kept for later requests of about their size.
class block_cache {
 public:
  explicit block_cache(const cuda_gpu& gpu) : gpu_(&gpu) {}

  /// Like `cudaMallocAsync`.
  cudaError_t take(void** data, std::size_t bytes, stream_ref stream) {
    bytes = (bytes + granule - 1) / granule * granule;
    const std::scoped_lock lock(mutex_);
    const auto too_large = free_.upper_bound(bytes + bytes / 8);
    for (auto found = free_.lower_bound(bytes); found != too_large; ++found) {
      block& own = found->second;
      // Waiting for another stream's work would keep copies from overlapping it.
      if (own.freed_on != stream.handle && !own.freed.passed()) continue;
      own.freed.hold(stream);  // a caller's stream may be a new one with the old handle
      *data = own.memory.get();
      used_.emplace(*data, std::move(free_.extract(found).mapped()));
      return cudaSuccess;
    }
    marker freed(*gpu_);
    const cudaError_t status = gpu_->attempt([&] { return cudaMalloc(data, bytes); });
    if (status == cudaSuccess)
      used_.emplace(*data, block{{*data, {gpu_->index()}}, bytes, std::move(freed)});
    return status;
  }

  /// Like `cudaFreeAsync`.
  void give(void* data, stream_ref stream) {
    const std::scoped_lock lock(mutex_);
    block own = std::move(used_.extract(data).mapped());
    own.freed.place(stream);
    own.freed_on = stream.handle;
    free_.emplace(own.bytes, std::move(own));
  }

  /// Returns the free blocks to the driver. Waits.
  void trim() {
    const std::scoped_lock lock(mutex_);
    free_.clear();
  }

  std::size_t free_bytes() const {
    const std::scoped_lock lock(mutex_);
    std::size_t sum = 0;
    for (const auto& each : free_) sum += each.first;
    return sum;
  }

 private:
  static constexpr std::size_t granule = 512;

  struct block {
    owned<void*, cudaFree> memory;
    std::size_t bytes;
    marker freed;
    cudaStream_t freed_on = nullptr;
  };

  const cuda_gpu* gpu_;
  mutable std::mutex mutex_;
  std::unordered_map<void*, block> used_;
  std::multimap<std::size_t, block> free_;  ///< by size
};

}  // namespace berth::detail
