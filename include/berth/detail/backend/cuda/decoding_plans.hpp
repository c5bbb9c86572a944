// Launch configurations of the decoding kernels. They need no CUDA, so the ledger uses them too.
#pragma once

#include <berth/detail/backend/kernels/cache.hpp>
#include <berth/detail/backend/kernels/experts.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/backend/kernels/sample.hpp>

#include <bit>
#include <limits>

namespace berth::detail {

/// The number of blocks that a plan aims for: about one per SM of an H100.
inline constexpr i64 filling_blocks = 128;
/// The portable maximum of a cluster's size.
inline constexpr int max_cluster_size = 8;

/// Whether `code_reader` can index a matrix of that size, in runs of `run` values.
template <class Codes>
bool readable_in_runs(const Codes& codes, i64 rows, i64 columns, i64 run) {
  return codes.codes != nullptr && columns % run == 0 && scales_cover(codes, run) &&
         rows * columns / 8 <= std::numeric_limits<int>::max();
}

/// A warp takes 32 outputs. In a step, each of its lanes loads 16 bytes of four of them. The warps
/// of a block lie `across` the outputs and along the inputs, and a cluster splits the inputs
/// further.
struct few_rows_plan {
  static constexpr int warps = 8, warp_outputs = 32;
  static constexpr int chunk = 1024;  ///< the columns of x that shared memory holds at a time
  /// The rows that one pass over a weight serves.
  static constexpr int tensor_core_rows = 16, float_rows = 4;

  int across = warps, cluster = 1;
  int tiles = 0;                   ///< of a group of rows
  int steps = 0, block_steps = 0;  ///< along all inputs, and in each block of a cluster
  i64 blocks = 0;

  BERTH_HOST_DEVICE static constexpr int lane_columns(weight_coding coding) {
    return coding == weight_coding::nibbles ? 32 : 16;
  }

  static bool takes(const few_rows_kernel& job) {
    bool all = job.inputs > 0;
    for (int i = 0; i < job.count; ++i) {
      const few_rows_weight& w = job.weights[i];
      const i64 run = lane_columns(job.coding);
      all = all && (job.coding == weight_coding::nibbles
                        ? readable_in_runs(w.nibbles, w.outputs, job.inputs, run)
                        : readable_in_runs(w.bytes, w.outputs, job.inputs, run));
    }
    return all;
  }

  /// The widest tiles that fill the GPU, since each tile reads all of x. The number of rows plays
  /// no part, so a row's sums do not depend on the batch.
  static few_rows_plan of(const few_rows_kernel& job, bool has_clusters) {
    few_rows_plan plan;
    plan.steps = static_cast<int>(divide_up(job.inputs, 4 * i64{lane_columns(job.coding)}));
    for (;; plan.across /= 2) {
      const int along = warps / plan.across;
      plan.tiles = static_cast<int>(job.tiles(i64{plan.across} * warp_outputs));
      const i64 tiles = job.groups() * plan.tiles;
      const i64 most = has_clusters ? larger(1, smaller(max_cluster_size, plan.steps / along)) : 1;
      const i64 parts = smaller(most, divide_up(filling_blocks, tiles));
      plan.block_steps = static_cast<int>(divide_up(plan.steps, parts));
      plan.cluster = static_cast<int>(divide_up(plan.steps, plan.block_steps));
      plan.blocks = tiles * plan.cluster;
      if (plan.blocks >= filling_blocks || plan.across == 1 || 2 * along > plan.steps) return plan;
    }
  }
};

/// A block takes a unit of `cache_attention_kernel`, or `heads` of its query heads if it has more.
/// A key is read by `lanes` adjacent lanes, eight values each.
struct cache_attention_plan {
  static constexpr int threads = 128;
  static constexpr int keys_in_flight = 4;  ///< of each thread

  int lanes, heads;
  int passes;  ///< blocks that read the same keys

  static bool takes(const cache_attention_kernel& job) {
    return job.cache.size > 0 && job.cache.size % 8 == 0 && job.cache.size <= 256;
  }

  static cache_attention_plan of(const cache_attention_kernel& job) {
    // Eight heads with float keys would not fit in registers.
    const int heads = job.group() > 4 && job.cache.first.type != dtype::f32 ? 8 : 4;
    return {static_cast<int>(std::bit_ceil(static_cast<u64>(job.cache.size / 8))), heads,
            static_cast<int>(divide_up(job.group(), heads))};
  }
};

/// The splits of a pack of outputs are shared among `lanes` adjacent lanes.
struct merge_splits_plan {
  static constexpr int threads = 128;

  int lanes;
  i64 blocks;

  static merge_splits_plan of(const merge_splits_kernel& job) {
    const i64 packs = job.size.rows * divide_up(job.size.columns, 8);
    int lanes = 1;
    while (lanes < smaller<i64>(job.size.depth, 32) && packs * lanes < filling_blocks * threads)
      lanes *= 2;
    return {lanes, divide_up(packs * lanes, threads)};
  }
};

/// A cluster takes a row of logits. Its size does not depend on the batch, so no sum's order does.
struct sample_plan {
  int cluster, max_threads;

  static sample_plan of(const sample_kernel& job, bool has_clusters) {
    constexpr i64 block_logits = 8192;
    const i64 parts = smaller<i64>(divide_up(job.vocabulary, block_logits), max_cluster_size);
    if (!has_clusters || parts == 1) return {1, sample_kernel::max_threads};
    // Two such blocks fit an SM, so a cluster need not wait for eight free ones.
    return {static_cast<int>(parts), sample_kernel::max_threads / 2};
  }
};

/// A thread dequantizes `packs` times eight values of one slot.
struct unpack_experts_plan {
  static constexpr int threads = 256, packs = 4;

  static bool takes(const unpack_experts_kernel& job) {
    return (job.left | job.window.columns | job.out.stride) % 8 == 0 &&
           reinterpret_cast<std::uintptr_t>(job.out.first.data) % 16 == 0 &&
           (readable_in_runs(job.like_nibbles, job.rows, job.columns, 8) ||
            readable_in_runs(job.like_bytes, job.rows, job.columns, 8));
  }

  static i64 blocks_per_slot(const unpack_experts_kernel& job) {
    return divide_up(job.window.rows * job.window.columns / 8, i64{threads} * packs);
  }
};

}  // namespace berth::detail
