// The caller's allocator as the source of a device's memory.
#pragma once

#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/gpu_device.hpp>

#include <map>

namespace berth::detail {

/// The members of `berth::allocator`.
struct allocator_calls {
  std::function<void*(std::size_t, CUstream_st*)> allocate;
  std::function<void(void*, std::size_t, CUstream_st*)> deallocate;
};

inline void* ask_allocator(const allocator_calls& calls, std::size_t bytes, CUstream_st* stream,
                           std::string& why) {
  try {
    void* data = calls.allocate(bytes, stream);
    if (data == nullptr) why = "; its allocator returned null";
    return data;
  } catch (const std::exception& error) {
    why = text("; its allocator threw: ", error.what());
    return nullptr;
  }
}

/// Returns `data`. Frees it and throws if it is misaligned or on another device.
inline void* checked_block(memory_source& source, device& place, void* data, std::size_t bytes) {
  if (data == nullptr) return nullptr;
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  const auto holder_of = place.backend().holder_of;
  if (aligned && (holder_of == nullptr || holder_of(data) == place.id().index)) return data;
  source.give(data, bytes);
  fail("use_allocator: the allocator of ", place.name(), " returned memory that is not ",
       aligned ? "on that GPU" : "aligned to 16 bytes");
}

class gpu_source final : public memory_source {
 public:
  gpu_source(gpu_device& cuda, allocator_calls calls) : gpu_(&cuda), calls_(std::move(calls)) {}

  void* take(std::size_t bytes, std::string& why) override {
    CUstream_st* stream = gpu_->stream(stream_kind::compute);
    void* data = nullptr;
    try {
      gpu_->with_gpu([&] { data = ask_allocator(calls_, bytes, stream, why); });
    } catch (const out_of_memory&) {  // NOLINT(bugprone-empty-catch)
      // A failed cudaMalloc leaves its error behind, even if the allocator then found room.
    }
    return checked_block(*this, *gpu_, data, bytes);
  }

  void give(void* data, std::size_t bytes) override {
    gpu_->with_gpu([&] { calls_.deallocate(data, bytes, gpu_->stream(stream_kind::compute)); });
  }

 private:
  gpu_device* gpu_;
  allocator_calls calls_;
};

/// Frees in stream order. Until then, a request of the same size reuses the block, so a host that
/// runs ahead does not allocate for every step.
class host_source final : public memory_source, public std::enable_shared_from_this<host_source> {
 public:
  host_source(cpu_device& place, allocator_calls calls)
      : place_(&place), calls_(std::move(calls)) {}

  void* take(std::size_t bytes, std::string& why) override {
    void* data = reuse_or_ask(bytes, why);
    if (data == nullptr) {
      place_->record()->wait();  // the queue may hold releases
      data = reuse_or_ask(bytes, why);
    }
    return checked_block(*this, *place_, data, bytes);
  }

  void give(void* data, std::size_t bytes) override {
    std::unique_lock lock(mutex_);
    const std::pair key{bytes, ++releases_};
    leaving_.emplace(key, data);
    lock.unlock();
    place_->enqueue_at_once(stream_kind::compute, [self = shared_from_this(), key] {
      const std::scoped_lock held(self->mutex_);
      if (const auto block = self->leaving_.extract(key))
        self->calls_.deallocate(block.mapped(), key.first, nullptr);
    });
  }

 private:
  void* reuse_or_ask(std::size_t bytes, std::string& why) {
    const std::scoped_lock lock(mutex_);
    const auto found = leaving_.lower_bound({bytes, 0});
    if (found != leaving_.end() && found->first.first == bytes)
      return leaving_.extract(found).mapped();
    return ask_allocator(calls_, bytes, nullptr, why);
  }

  cpu_device* place_;
  allocator_calls calls_;
  std::mutex mutex_;  ///< also keeps the callbacks from running at once
  u64 releases_ = 0;
  std::map<std::pair<std::size_t, u64>, void*> leaving_;  ///< by size and release
};

}  // namespace berth::detail
