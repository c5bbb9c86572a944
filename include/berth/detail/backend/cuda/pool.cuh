// A device's memory, in stream order.
//
// A pool is never opened to other cards. Only their kernels would need that, and after
// cudaMemPoolSetAccess some drivers let a peer copy into the pool succeed without writing its data
// (NVIDIA's bug 6098762).
#pragma once

#include <berth/detail/backend/cuda/stream.cuh>

#include <cstdint>
#include <map>

namespace berth::detail {

class cuda_pool {
 public:
  explicit cuda_pool(const cuda_card& card) : card_(&card) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = card.index();
    cudaMemPool_t handle = nullptr;
    card.call("cudaMemPoolCreate", [&] { return cudaMemPoolCreate(&handle, &properties); });
    pool_ = {handle, {card.index()}};
    // By default every synchronization would hand the free memory back to the system.
    std::uint64_t keep = ~std::uint64_t{0};
    card.call("cudaMemPoolSetAttribute", [&] {
      return cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &keep);
    });
    const std::scoped_lock lock(all().mutex);
    all().cards.emplace(handle, card.index());
  }
  cuda_pool(const cuda_pool&) = delete;
  cuda_pool& operator=(const cuda_pool&) = delete;

  ~cuda_pool() {
    const std::scoped_lock lock(all().mutex);
    all().cards.erase(pool_.get());
  }

  /// Null if there is no room, even after all queued work has freed what it will.
  void* take(std::size_t bytes, stream_ref stream) {
    void* data = nullptr;
    const auto allocate = [&] {
      return cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream.handle);
    };
    cudaError_t status = card_->attempt(allocate);
    if (status == cudaErrorMemoryAllocation) {
      trim_card();
      status = card_->attempt(allocate);
    }
    if (status == cudaErrorMemoryAllocation) return nullptr;
    card_->check("cudaMallocFromPoolAsync", status);
    return data;
  }

  /// Frees after `stream`'s work so far. A failed card reports at its next wait instead.
  static void give(void* data, stream_ref stream) noexcept {
    stream.card->attempt([&] { return cudaFreeAsync(data, stream.handle); });
  }

  /// What the card has free, and what this pool holds but does not use.
  std::size_t available() const {
    std::size_t unclaimed = 0;
    std::size_t total = 0;
    card_->call("cudaMemGetInfo", [&] { return cudaMemGetInfo(&unclaimed, &total); });
    const std::size_t held = attribute(cudaMemPoolAttrReservedMemCurrent);
    return unclaimed + held - std::min(held, attribute(cudaMemPoolAttrUsedMemCurrent));
  }

 private:
  struct registry {
    std::mutex mutex;
    std::map<cudaMemPool_t, int> cards;
  };

  BERTH_SHARED static registry& all() {
    static immortal<registry> pools;
    return pools.value;
  }

  std::size_t attribute(cudaMemPoolAttr which) const {
    std::uint64_t value = 0;
    card_->call("cudaMemPoolGetAttribute",
                [&] { return cudaMemPoolGetAttribute(pool_.get(), which, &value); });
    return value;
  }

  /// Two tags may share the card, and the other's pool may hold what this one needs.
  void trim_card() {
    card_->call("cudaDeviceSynchronize", [] { return cudaDeviceSynchronize(); });
    const std::scoped_lock lock(all().mutex);
    for (const auto& entry : all().cards) {
      if (entry.second == card_->index())
        card_->call("cudaMemPoolTrimTo", [&] { return cudaMemPoolTrimTo(entry.first, 0); });
    }
  }

  const cuda_card* card_;
  owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

/// Memory for what is queued on `stream` during a scope.
class pool_scratch {
 public:
  /// Throws `out_of_memory`, with `purpose` in the message.
  pool_scratch(cuda_pool& pool, std::size_t bytes, stream_ref stream, const char* purpose)
      : stream_(stream), data_(pool.take(bytes, stream)) {
    if (data_ == nullptr) stream.card->check(purpose, cudaErrorMemoryAllocation);
  }
  pool_scratch(const pool_scratch&) = delete;
  pool_scratch& operator=(const pool_scratch&) = delete;
  ~pool_scratch() { cuda_pool::give(data_, stream_); }

  void* data() const { return data_; }

 private:
  stream_ref stream_;
  void* data_;
};

}  // namespace berth::detail
