// Compacts the counted tokens with CUB, which, unlike Thrust's copy_if, does not wait on the host.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/labels.hpp>

#include <cub/device/device_select.cuh>

namespace berth::detail {

struct is_token {
  BERTH_HOST_DEVICE bool operator()(int candidate) const { return candidate != nothing; }
};

inline void launch_select_tokens(cuda_device& target, const select_tokens_kernel& job) {
  const array found = allocate(target, dtype::i32, {});
  std::size_t bytes = 0;
  const auto select = [&](void* scratch) {
    int* count = found.write().as<int>();
    cudaStream_t stream = target.stream(stream_kind::compute);
    target.card().call("cub::DeviceSelect::If", [&] {
      return cub::DeviceSelect::If(scratch, bytes, job.candidates, job.selection, count,
                                   static_cast<int>(job.tokens), is_token{}, stream);
    });
  };
  select(nullptr);  // only sets `bytes`
  select(allocate(target, dtype::u8, {static_cast<i64>(bytes)}).write().data);
}

}  // namespace berth::detail
