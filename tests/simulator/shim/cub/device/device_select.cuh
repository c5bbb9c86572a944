// CUB's compaction, as a host loop in stream order.
#pragma once
#pragma GCC system_header

#include <cuda_runtime.h>

namespace cub {

struct DeviceSelect {
  template <class In, class Out, class Count, class Test>
  static cudaError_t If(void* scratch, std::size_t& scratch_bytes, In in, Out out, Count selected,
                        std::int64_t count, Test test, cudaStream_t stream = nullptr) {
    const auto needed = static_cast<std::size_t>(767 + count / 128);
    if (scratch == nullptr) {
      scratch_bytes = needed;
      return cudaSuccess;
    }
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    const auto loop = [=] {
      std::memset(scratch, 0, needed);
      std::int64_t kept = 0;
      for (std::int64_t i = 0; i < count; ++i) {
        if (test(in[i])) out[kept++] = in[i];
      }
      *selected = kept;
    };
    return simulator::queue_host_loop("cub::DeviceSelect", stream, loop,
                                      simulator::words_in(scratch, out, selected, in, test));
  }
};

}  // namespace cub
