// The row pass with one read and one write of the logits, for GPUs with thread-block clusters.
//
// A cluster holds a row in its registers between the reduction and the gradient. Each warp owns a
// contiguous span, so a thread's eight accesses differ by constants whatever the block's size.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/row_pass.hpp>

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace berth::detail::one_read {

inline constexpr int packs = 8;  ///< of 16 bytes, per thread
inline constexpr int warp_bytes = packs * warp_size * 16;
inline constexpr int resident_warps = 32;  ///< per SM, at 64 registers per thread
inline constexpr int max_warps = 16;       ///< so that one block loads while another reduces
inline constexpr int max_cluster_size = 8;

template <class T>
inline constexpr int width = 16 / sizeof(T);
/// Elements between one pack of a thread and its next.
template <class T>
inline constexpr int step = warp_size * width<T>;

template <class T>
__device__ pack<float, width<T>> widened(const uint4& raw) {
  return each([](T value) { return static_cast<float>(value); }, same_bits<pack<T, width<T>>>(raw));
}

template <class T>
__device__ uint4 narrowed(const pack<float, width<T>>& v) {
  if constexpr (std::is_same_v<T, float>)
    return same_bits<uint4>(v);
  else
    return same_bits<uint4>(in_pairs<T>(v));
}

/// Compares 16-bit values in pairs, without widening them.
template <class T>
__device__ float largest(const pack<uint4, packs>& held) {
  if constexpr (std::is_same_v<T, float>) {
    return fold(same_bits<pack<float, 4 * packs>>(held),
                [](float a, float b) { return fmaxf(a, b); });
  } else {
    using pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
    const auto top =
        same_bits<pack<T, 2>>(fold(same_bits<pack<u32, 4 * packs>>(held), [](u32 a, u32 b) {
          return same_bits<u32>(__hmax2(same_bits<pair>(a), same_bits<pair>(b)));
        }));
    return fmaxf(top[0], top[1]);
  }
}

/// A thread's packs, from column `first` on, with -inf outside the row. They are aligned to 16
/// bytes, so a row's first and last may be partial. Those come last, as assembling one waits for
/// memory and would hold up the other loads.
template <class T>
__device__ pack<uint4, packs> load(const T* row, int first, int columns) {
  const auto whole = [columns](int at) { return at >= 0 && at + width<T> <= columns; };
  const auto outside = same_bits<uint4>(generate<width<T>>([](int) { return T(-infinity); }));
  auto held = generate<packs>([&](int k) {
    const int at = first + k * step<T>;
    return whole(at) ? *reinterpret_cast<const uint4*>(row + at) : outside;
  });
  BERTH_UNROLL
  for (int k = 0; k < packs; ++k) {
    const int at = first + k * step<T>;
    if (whole(at) || at + width<T> <= 0 || at >= columns) continue;
    held[k] = same_bits<uint4>(generate<width<T>>(
        [&](int j) { return at + j >= 0 && at + j < columns ? row[at + j] : T(-infinity); }));
  }
  return held;
}

template <class T>
__device__ void store(T* row, int at, int columns, const uint4& raw) {
  if (at >= 0 && at + width<T> <= columns) {
    *reinterpret_cast<uint4*>(row + at) = raw;
    return;
  }
  const auto values = same_bits<pack<T, width<T>>>(raw);
  BERTH_UNROLL
  for (int j = 0; j < width<T>; ++j) {
    if (at + j >= 0 && at + j < columns) row[at + j] = values[j];
  }
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

/// Every lane gets the result.
template <bool General>
__device__ row_summary merge_warp(row_summary mine) {
  BERTH_UNROLL
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    const auto across = [distance](float value) { return __shfl_xor_sync(~0U, value, distance); };
    mine = merge_summaries{}(
        mine, {across(mine.max), across(mine.sum), General ? across(mine.smoothing_sum) : 0});
  }
  return mine;
}

/// Every thread of the cluster calls it, once.
template <bool General>
__device__ row_summary merge_cluster(row_summary mine) {
  __shared__ float4 of_warp[max_warps], of_block[max_cluster_size];
  const auto cluster = cooperative_groups::this_cluster();
  const unsigned lane = threadIdx.x % warp_size;
  const auto merge_first = [lane](unsigned count, const float4* parts) {
    return merge_warp<General>(
        lane < count ? row_summary{parts[lane].x, parts[lane].y, parts[lane].z} : row_summary{});
  };
  mine = merge_warp<General>(mine);
  if (lane == 0) of_warp[threadIdx.x / warp_size] = {mine.max, mine.sum, mine.smoothing_sum, 0};
  cluster.sync();  // also: every block has started, so its shared memory may be written
  if (threadIdx.x < warp_size) {
    mine = merge_first(blockDim.x / warp_size, of_warp);
    if (lane < cluster.num_blocks()) {
      *cluster.map_shared_rank(&of_block[cluster.block_rank()], static_cast<int>(lane)) = {
          mine.max, mine.sum, mine.smoothing_sum, 0};
    }
  }
  cluster.sync();
  return merge_first(cluster.num_blocks(), of_block);
}

#endif

/// One cluster per row. Spans start at multiples of `alignment` bytes, a power of two. `General`
/// adds a positive logit scale, the softcap, and label smoothing without class weights.
template <class T, bool General>
__global__ void __launch_bounds__(max_warps* warp_size, resident_warps / max_warps)
    kernel(const __grid_constant__ row_pass_kernel job, unsigned alignment) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  const i64 row = blockIdx.x / cluster.num_blocks();
  const auto columns = static_cast<int>(job.table.vocabulary);
  const T* logits = job.logits.first.as<T>() + row * job.logits.stride;
  const auto gradient = [&] { return job.gradient.first.as<T>() + row * job.gradient.stride; };
  const auto skew =
      static_cast<int>((reinterpret_cast<std::uintptr_t>(logits) & (alignment - 1)) / sizeof(T));
  const auto thread = static_cast<int>(cluster.thread_rank());
  const int first = thread / warp_size * packs * step<T> + thread % warp_size * width<T> - skew;

  const i64 token = job.table.token_of(job.first_row + row);
  const int target = job.table.target_of(token);
  if (target == nothing) {  // the whole cluster leaves, so no barrier waits for it
    for (int k = 0; job.gradient && k < packs; ++k)
      store(gradient(), first + k * step<T>, columns, {});
    return;
  }

  auto held = load(logits, first, columns);
  const auto final_logits = [&](const auto& raw) { return General ? job.transform(raw) : raw; };
  // The gradient may overwrite the logits in place, and the thread that holds the label's column
  // stores it once it has passed the barrier in `merge_cluster`. So every thread reads this logit
  // before that barrier. The token's terms are loaded here too, as later their latency would show.
  const float label = final_logits(pack<float, 1>{{logits[target]}})[0];
  const token_terms terms = job.table.terms_of(token, target);

  row_summary summary;
  summary.max = fmaxf(lowest_logit, final_logits(pack<float, 1>{{largest<T>(held)}})[0]);
  BERTH_UNROLL
  for (int k = 0; k < packs; ++k) {
    const auto z = final_logits(widened<T>(held[k]));
    summary.sum += exponential_sum(z, summary.max);
    if (General && job.table.smoothing != 0) {
      const auto inside = generate<width<T>>([&](int j) {
        return static_cast<u32>(first + k * step<T> + j) < static_cast<u32>(columns) ? 1.0F : 0.0F;
      });
      summary.smoothing_sum += smoothing_sum_of(z, inside, label);
    }
  }
  summary = merge_cluster<General>(summary);
  const row_gradient slope = job.table.conclude(token, terms, label, summary, thread == 0);
  if (!job.gradient) return;

  T* out = gradient();
  BERTH_UNROLL
  for (int k = 0; k < packs; ++k) {
#ifdef __CUDA_ARCH__
    // Without this the compiler keeps the widened floats of the first pass, and spills.
    asm volatile("" : "+r"(held[k].x), "+r"(held[k].y), "+r"(held[k].z), "+r"(held[k].w));
#endif
    const int at = first + k * step<T>;
    const auto z = final_logits(widened<T>(held[k]));
    auto g = softmax_gradient(z, target - at, summary, slope);
    if constexpr (General)
      g = job.transform.chain(each([&](float x) { return x - slope.uniform; }, g), z);
    store(out, at, columns, narrowed<T>(g));
  }
#endif
}

/// Of the clusters with at least `warps`, the one that keeps the most rows resident per SM, and
/// then the one with the fewest blocks. Its `cluster` is 0 if there is none.
inline launch_shape cluster_for(i64 warps) {
  launch_shape best;
  double best_use = 0;
  for (int blocks = 1; blocks <= max_cluster_size; ++blocks) {
    for (i64 size = divide_up(warps, blocks); size <= max_warps; ++size) {
      const i64 resident = resident_warps / size;
      const double use = static_cast<double>(resident) / blocks;  // rows per SM
      if (use <= best_use) continue;
      best = {blocks, static_cast<int>(size) * warp_size, 0, blocks};
      best_use = use;
    }
  }
  return best;
}

template <class T>
auto kernel_for(bool general) {
  return general ? kernel<T, true> : kernel<T, false>;
}

/// Returns false to leave unsupported options to the two-pass kernel.
inline bool launch(cuda_device& target, const row_pass_kernel& job) {
  const token_table& table = job.table;
  if (job.bias || (job.gradient && job.accumulate) || table.lse != nullptr ||
      table.argmax != nullptr || table.entropy != nullptr || !(job.transform.scale > 0) ||
      (table.smoothing != 0 && table.class_weight != nullptr)) {
    return false;
  }
  const dtype type = job.logits.first.type;
  const auto address = [](const matrix_view& x, i64 row) {
    return reinterpret_cast<std::intptr_t>(x.first.data) + row * x.stride * size_of(x.first.type);
  };
  for (i64 row = 0; job.gradient && row < smaller<i64>(job.rows, 2); ++row) {
    if ((address(job.gradient, row) - address(job.logits, row)) % 16 != 0) return false;
  }
  const auto warps_at = [&](i64 alignment) {
    const bool aligned = (address(job.logits, 0) | address(job.logits, 1)) % alignment == 0;
    return divide_up(table.vocabulary * size_of(type) + (aligned ? 0 : alignment - size_of(type)),
                     warp_bytes);
  };
  // Whole cache lines, unless they cost another warp.
  const unsigned alignment = warps_at(128) == warps_at(16) ? 128 : 16;
  launch_shape shape = cluster_for(warps_at(alignment));
  shape.blocks *= job.rows;

  const bool general = table.smoothing != 0 || !job.transform.identity();
  const auto chosen = type == dtype::bf16  ? kernel_for<bf16>(general)
                      : type == dtype::f16 ? kernel_for<f16>(general)
                                           : kernel_for<float>(general);
  if (shape.cluster == 0 || shape.blocks > max_blocks || !compiled_for(target, chosen, 90))
    return false;
  launch_kernel(target, chosen, shape, job, alignment);
  return true;
}

}  // namespace berth::detail::one_read
