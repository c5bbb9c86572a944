// CUB's merge sort, as a host loop in stream order.
#pragma once
#pragma GCC system_header

#include <cuda_runtime.h>

namespace cub {

struct DeviceMergeSort {
  template <class Key, class Compare>
  static cudaError_t StableSortKeys(void* scratch, std::size_t& scratch_bytes, Key* keys,
                                    std::int64_t count, Compare before,
                                    cudaStream_t stream = nullptr) {
    const std::size_t needed = 767 + static_cast<std::size_t>(count) * sizeof(Key);
    if (scratch == nullptr) {
      scratch_bytes = needed;
      return cudaSuccess;
    }
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    const auto loop = [=] {
      std::memset(scratch, 0, needed);
      std::stable_sort(keys, keys + count, before);
    };
    return simulator::queue_host_loop("cub::DeviceMergeSort", stream, loop,
                                      simulator::words_in(scratch, keys));
  }
};

}  // namespace cub
