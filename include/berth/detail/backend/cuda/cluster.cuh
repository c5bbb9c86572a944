// Thread-block clusters, for kernels that also run on GPUs without them.
#pragma once

#include <berth/detail/backend/cuda/team.cuh>

#include <cooperative_groups.h>

namespace berth::detail {

/// The blocks of a cluster as one team. Before sm_90 there is only one, launched without a cluster.
struct cluster_team {
  static constexpr int width = cuda_team::width;
  int blocks;

  /// For `launch_shape::cluster`.
  static int launch_size(int blocks) { return blocks > 1 ? blocks : 0; }

  __device__ int rank() const { return static_cast<int>(blockIdx.x) % blocks; }
  __device__ i64 first() const { return rank() * cuda_team{}.step() + cuda_team{}.first(); }
  __device__ i64 step() const { return blocks * cuda_team{}.step(); }
  __device__ bool leader() const { return first() == 0; }

  __device__ pack<float, width> load(view from, i64 count, float fill) const {
    return cuda_team{}.load(from, count, fill);
  }

  __device__ void sync() const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (blocks > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  /// The address of `shared` in block `other`. Read it only between two calls of `sync`: outside
  /// them that block may not be running.
  template <class T>
  __device__ const T* in_block([[maybe_unused]] int other, T* shared) const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (blocks > 1) return cooperative_groups::this_cluster().map_shared_rank(shared, other);
#endif
    return shared;
  }

  template <class V, class Combine>
  __device__ V reduce(V value, Combine combine) const {
    __shared__ words_of<V> of_block;
    value = cuda_team{}.reduce(value, combine);
    if (blocks == 1) return value;
    if (threadIdx.x == 0) of_block = words_of<V>::from(value);
    sync();
    value = in_block(0, &of_block)->value(value);
    for (int other = 1; other < blocks; ++other)
      value = combine(value, in_block(other, &of_block)->value(value));
    sync();
    return value;
  }
};

}  // namespace berth::detail
