// Runs `sample_kernel` with its histogram in shared memory.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/sample.hpp>

namespace berth::detail {

struct shared_sampler {
  static constexpr bool by_row = true;
  static constexpr int max_threads = sample_kernel::max_threads;
  sample_kernel job;

  struct atomic_add {
    __device__ u32 operator()(u32& sum, u32 term) const { return atomicAdd(&sum, term); }
  };

  BERTH_HOST_DEVICE grid extent() const { return job.extent(); }

  __device__ void operator()(const cuda_team& team, i64 row) const {
    __shared__ radix_histogram<atomic_add> histogram;
    job.sample(team, row, histogram);
  }
};

inline void launch_sample(cuda_device& target, const sample_kernel& job) {
  run_on_card(target, shared_sampler{job});
}

}  // namespace berth::detail
