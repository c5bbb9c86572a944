// Launch configurations of the decoding kernels. They need no CUDA, so the ledger uses them too.
#pragma once

#include <berth/detail/backend/kernels/cache.hpp>
#include <berth/detail/backend/kernels/dequantize.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/backend/kernels/sample.hpp>
#include <berth/detail/backend/tuning.hpp>

#include <bit>
#include <limits>

namespace berth::detail {

/// The number of blocks that a plan aims for: about one per SM of an H100.
inline constexpr i64 filling_blocks = 128;
/// The portable maximum of a cluster's size.
inline constexpr int max_cluster_size = 8;

/// Whether `code_reader` can index a matrix of that size, in runs of `run` values.
inline bool readable_in_runs(const coded_matrix& from, i64 rows, i64 columns, i64 run) {
  if (!from.uniform || columns % run != 0 || rows * columns / 8 > std::numeric_limits<int>::max())
    return false;
  if (from.has_bytes()) return scales_cover(from.bytes, run);
  if (from.has_nibbles())
    return from.coding == weight_coding::nvfp4 || scales_cover(from.nibbles, run);
  const affine_codes& affine = from.affine;
  if (affine.rounding == dtype::f32 || rows * affine.groups > std::numeric_limits<int>::max())
    return false;
  return affine.group_of == nullptr ? scales_cover(affine, run) : affine.bits == 4;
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
    const bool bytes = coding == weight_coding::int8 || coding == weight_coding::e4m3 ||
                       coding == weight_coding::affine8;
    return bytes ? 16 : 32;
  }

  /// In act-order, the groups of the widest weight. Shared memory holds their scales.
  static i64 indexed_groups(const few_rows_kernel& job) {
    i64 most = 0;
    for (int i = 0; i < job.count && job.coding == weight_coding::indexed4; ++i)
      most = larger(most, job.weights[i].codes.affine.groups);
    return most;
  }

  static bool takes(const few_rows_kernel& job) {
    bool all = job.inputs > 0 && indexed_groups(job) <= gpu_tuning.decoding.indexed_groups;
    for (int i = 0; i < job.count; ++i) {
      const few_rows_weight& w = job.weights[i];
      all = all && readable_in_runs(w.codes, w.outputs, job.inputs, lane_columns(job.coding)) &&
            (job.coding != weight_coding::indexed4 ||
             w.codes.affine.rounding == job.weights[0].codes.affine.rounding);
    }
    return all;
  }

  /// The widest tiles that fill the GPU, since each tile reads all of x. The number of rows plays
  /// no part, so a row's sums do not depend on the batch.
  static few_rows_plan of(const few_rows_kernel& job, bool has_clusters) {
    few_rows_plan plan;
    if (job.coding == weight_coding::indexed4) plan.across = 1;  // only one warp's scales fit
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
struct dequantize_plan {
  static constexpr int threads = 256, packs = 4;

  /// Whether a whole 4-bit matrix can be read as one row of words. A row may end in mid-word.
  static bool takes_flat(const dequantize_kernel& job) {
    const nibble_codes& from = job.from.nibbles;
    const i64 count = job.rows * job.columns;
    return job.from.has_nibbles() && job.from.stack == nullptr && aligned(job) &&
           job.window.size.rows * job.window.size.columns == count && scales_cover(from, 8) &&
           (job.columns | job.out.stride) % 4 == 0 && count % 8 == 0 &&
           count / (splits_words(job) ? 4 : 8) <= std::numeric_limits<u32>::max();
  }

  static bool splits_words(const dequantize_kernel& job) {
    return (job.columns | job.out.stride) % 8 != 0;
  }

  /// Whether the window is in whole packs, which a `code_reader` can read.
  static bool takes(const dequantize_kernel& job) {
    return (job.window.left | job.window.size.columns | job.out.stride) % 8 == 0 && aligned(job) &&
           readable_in_runs(job.from, job.rows, job.columns, 8);
  }

  static bool aligned(const dequantize_kernel& job) {
    return reinterpret_cast<std::uintptr_t>(job.out.first.data) % 16 == 0;
  }

  static i64 blocks_per_slot(const dequantize_kernel& job) {
    return divide_up(job.window.size.rows * job.window.size.columns / 8, i64{threads} * packs);
  }
};

}  // namespace berth::detail
