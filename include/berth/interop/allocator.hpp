// The caller's allocator in place of a device's pool.
#pragma once

#include <berth/interop/detail/memory_sources.hpp>
#include <berth/tensor/binding.hpp>

namespace berth {

/// On a GPU, both are called with that device current and get its compute stream: memory
/// is used and freed in that stream's order. On a CPU device the stream is null, and `deallocate`
/// runs on a worker thread once the block's last use is over. They must not call berth.
struct allocator {
  /// Returns memory aligned to 16 bytes or more. Without room, it returns null or throws.
  std::function<void*(std::size_t bytes, CUstream_st* stream)> allocate;
  std::function<void(void* data, std::size_t bytes, CUstream_st* stream)> deallocate;
};

/// From now on, `D`'s tensors and workspaces come from `calls`. Every block goes back to where it
/// came from, so what the callbacks refer to must outlive those tensors and a `synchronize<D>()`.
template <Device D>
void use_allocator(allocator calls) {
  using namespace detail;
  require(calls.allocate && calls.deallocate,
          "use_allocator: give both allocate and deallocate, or no argument for berth's own pool");
  device& place = device_for<D>();
  allocator_calls own{std::move(calls.allocate), std::move(calls.deallocate)};
  if constexpr (Gpu<D>)
    place.use_source(std::make_shared<gpu_source>(static_cast<gpu_device&>(place), std::move(own)));
  else
    place.use_source(
        std::make_shared<host_source>(static_cast<cpu_device&>(place), std::move(own)));
}

/// Goes back to berth's own pool.
template <Device D>
void use_allocator() {
  detail::device_for<D>().use_source(nullptr);
}

}  // namespace berth
