// Compacts the counted tokens with CUB, which, unlike Thrust's copy_if, does not wait on the host.
// It is a part of its own because CUB is slow to compile.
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
  int* count = found.write().as<int>();
  call_cub(target, "cub::DeviceSelect::If", [&](void* scratch, std::size_t& bytes, auto stream) {
    return cub::DeviceSelect::If(scratch, bytes, job.candidates, job.selection, count,
                                 static_cast<int>(job.tokens), is_token{}, stream);
  });
}

BERTH_REGISTRATION void register_select_kernels() {
  register_launcher<select_tokens_kernel, launch_select_tokens>();
}

}  // namespace berth::detail
