// A GPU's stream-ordered allocator.
//
// A pool never grants access to other GPUs. Only their kernels would need that, and after
// cudaMemPoolSetAccess some drivers let a peer copy into the pool succeed without writing its data
// (NVIDIA's bug 6098762).
#pragma once

#include <berth/detail/backend/cuda/block_cache.cuh>

#include <cstdint>
#include <set>

namespace berth::detail {

/// CUDA's memory pool, or a `block_cache` on a GPU that has none.
class cuda_pool {
 public:
  explicit cuda_pool(const cuda_gpu& gpu) : gpu_(&gpu), blocks_(gpu) {
    int supported = 0;
    gpu.call("cudaDeviceGetAttribute", [&] {
      return cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, gpu.index());
    });
    if (supported != 0) create_pool();
    const std::scoped_lock lock(all().mutex);
    all().pools.insert(this);
  }
  cuda_pool(const cuda_pool&) = delete;
  cuda_pool& operator=(const cuda_pool&) = delete;

  ~cuda_pool() {
    const std::scoped_lock lock(all().mutex);
    all().pools.erase(this);
  }

  /// Returns null if memory is exhausted, even after queued frees have run.
  void* take(std::size_t bytes, stream_ref stream) {
    void* data = nullptr;
    const auto allocate = [&] {
      if (!pool_) return blocks_.take(&data, bytes, stream);
      return gpu_->attempt(
          [&] { return cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream.handle); });
    };
    cudaError_t status = allocate();
    if (status == cudaErrorMemoryAllocation) {
      trim_gpu();
      status = allocate();
    }
    if (status == cudaErrorMemoryAllocation) return nullptr;
    gpu_->check(pool_ ? "cudaMallocFromPoolAsync" : "cudaMalloc", status);
    return data;
  }

  /// Frees after `stream`'s work so far.
  void give(void* data, stream_ref stream) noexcept {
    try {
      if (!pool_) return blocks_.give(data, stream);
      stream.gpu->attempt([&] { return cudaFreeAsync(data, stream.handle); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed GPU reports at its next wait
    }
  }

  /// The GPU's free bytes, plus those that this pool holds unused.
  std::size_t available() const {
    std::size_t unclaimed = 0;
    std::size_t total = 0;
    gpu_->call("cudaMemGetInfo", [&] { return cudaMemGetInfo(&unclaimed, &total); });
    if (!pool_) return unclaimed + blocks_.free_bytes();
    const std::size_t held = attribute(cudaMemPoolAttrReservedMemCurrent);
    return unclaimed + held - std::min(held, attribute(cudaMemPoolAttrUsedMemCurrent));
  }

 private:
  struct registry {
    std::mutex mutex;
    std::set<cuda_pool*> pools;
  };

  BERTH_SHARED static registry& all() {
    static immortal<registry> pools;
    return pools.value;
  }

  void create_pool() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = gpu_->index();
    cudaMemPool_t handle = nullptr;
    gpu_->call("cudaMemPoolCreate", [&] { return cudaMemPoolCreate(&handle, &properties); });
    pool_ = {handle, {gpu_->index()}};
    // By default every synchronization would hand the free memory back to the system.
    std::uint64_t keep = ~std::uint64_t{0};
    gpu_->call("cudaMemPoolSetAttribute", [&] {
      return cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &keep);
    });
  }

  std::size_t attribute(cudaMemPoolAttr which) const {
    std::uint64_t value = 0;
    gpu_->call("cudaMemPoolGetAttribute",
               [&] { return cudaMemPoolGetAttribute(pool_.get(), which, &value); });
    return value;
  }

  void trim() {
    if (!pool_) return blocks_.trim();
    gpu_->call("cudaMemPoolTrimTo", [&] { return cudaMemPoolTrimTo(pool_.get(), 0); });
  }

  /// Two tags may share the GPU, and the other's pool may hold what this one needs.
  void trim_gpu() {
    gpu_->call("cudaDeviceSynchronize", [] { return cudaDeviceSynchronize(); });
    const std::scoped_lock lock(all().mutex);
    for (cuda_pool* each : all().pools) {
      if (each->gpu_->index() == gpu_->index()) each->trim();
    }
  }

  const cuda_gpu* gpu_;
  owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  block_cache blocks_;  ///< used if there is no `pool_`
};

/// Memory for what is queued on `stream` during a scope.
class pool_scratch {
 public:
  /// Throws `out_of_memory`, with `purpose` in the message.
  pool_scratch(cuda_pool& pool, std::size_t bytes, stream_ref stream, const char* purpose)
      : pool_(&pool), stream_(stream), data_(pool.take(bytes, stream)) {
    if (data_ == nullptr) stream.gpu->check(purpose, cudaErrorMemoryAllocation);
  }
  pool_scratch(const pool_scratch&) = delete;
  pool_scratch& operator=(const pool_scratch&) = delete;
  ~pool_scratch() { pool_->give(data_, stream_); }

  void* data() const { return data_; }

 private:
  cuda_pool* pool_;
  stream_ref stream_;
  void* data_;
};

}  // namespace berth::detail
