// Runs `sample_kernel` with a cluster for each row, and with its histogram in shared memory.
#pragma once

#include <berth/detail/backend/cuda/cluster.cuh>
#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/cuda/skeleton.cuh>

namespace berth::detail::sampler {

struct atomic_add {
  __device__ u32 operator()(u32& sum, u32 term) const { return atomicAdd(&sum, term); }
};

/// Each block counts its own logits, and then adds up all blocks' counts for itself.
struct cluster_histogram {
  static constexpr int digit_bits = radix_histogram<atomic_add>::digit_bits;
  radix_histogram<atomic_add> own, all;

  __device__ void clear(const cluster_team& /*team*/) { own.clear(cuda_team{}); }
  __device__ void add(u32 bin, u64 weight) { own.add(bin, weight); }

  __device__ void close(const cluster_team& team) {
    team.sync();
    for (u32 bin = threadIdx.x; bin < 1U << digit_bits; bin += blockDim.x) {
      u64 sum = 0;
      for (int other = 0; other < team.blocks; ++other)
        sum += team.in_block(other, &own)->weight_in(bin);
      all.set(bin, sum);
    }
    team.sync();
    all.close(cuda_team{});
  }

  __device__ u64 total() const { return all.total(); }
  __device__ u32 select(u64& goal) const { return all.select(goal); }
};

/// A template, because a kernel cannot be inline.
template <class Job>
__global__ void __launch_bounds__(Job::max_threads, 1)
    kernel(const __grid_constant__ Job job, int blocks) {
  __shared__ cluster_histogram histogram;
  job.sample(cluster_team{blocks}, static_cast<int>(blockIdx.x) / blocks, histogram);
}

inline void launch(cuda_device& target, const sample_kernel& job) {
  const auto chosen = kernel<sample_kernel>;
  const auto config = sample_plan::of(job, compiled_for(target, chosen, 90));
  const int threads = threads_for(divide_up(job.vocabulary, i64{cuda_team::width} * config.cluster),
                                  config.max_threads);
  launch_kernel(target, chosen,
                {job.rows * config.cluster, threads, 0, cluster_team::launch_size(config.cluster)},
                job, config.cluster);
}

}  // namespace berth::detail::sampler
