// Block and chunk sizes for each back end. None changes a result by more than rounding.
#pragma once

#include <berth/base/detail/config.hpp>

#include <cstddef>

namespace berth::detail {

struct attention_tuning {
  bool flash;  ///< use the CPU flash kernels; the rest is for the blocked path
  i64 block;   ///< queries at a time
  i64 scores;  ///< per head at a time, unless a single row needs more
  i64 waste;   ///< tokens of padding that cost as much as the launches of one more batch
};

/// Rows in a chunk of the fused loss. Taller chunks take more memory, and make the GEMMs no faster.
struct loss_tuning {
  i64 rows;           ///< on the row pass, with a frozen head
  i64 epilogue_rows;  ///< on the epilogue path, with a frozen head
  i64 trained_rows;   ///< with a trained 16-bit head, as each chunk adds to all of its gradient
  i64 trained_f32_rows;
  bool has_epilogue;  ///< some devices default to the epilogue path, so plans allow for it
  /// Columns of a slab that stays in the cache between a GEMM and the epilogue; 0 for no such path.
  i64 unfused_slab = 0;
};

/// For a small k, top-k first selects the best k of each segment of a row, and sorts only those.
struct sort_tuning {
  i64 segment;
  i64 max_k;
  i64 min_ratio;  ///< of the row's length to k
};

/// The length of the parts into which cumsum cuts its axis.
struct scan_tuning {
  i64 last_axis_span;
  i64 span;
};

struct scatter_tuning {
  i64 sort_from;        ///< sort the indices if there are this many; 0 for never
  i64 embedding_teams;  ///< teams for an embedding's gradient; a power of two
};

struct decoding_tuning {
  /// The most rows for the skinny GEMM, with plain and quantized weights. More go to BLAS.
  i64 plain_rows, quantized_rows;
  i64 indexed_groups;  ///< the most groups in a row of an act-order weight, for the same
  /// Split-KV attention aims for `units` of work, with at least `keys` keys per split.
  i64 keys, units;
  i64 prompt_tokens;  ///< per prefill pass, unless a single prompt has more
};

struct expert_tuning {
  /// Each expert's rows are padded to whole blocks of at most this size. 0 if `gemm` takes `sizes`.
  i64 most_block_rows;
  std::size_t scratch_bytes;  ///< for dequantized weights, and for a weight gradient's terms
};

struct backend_tuning {
  attention_tuning attention;
  loss_tuning loss;
  sort_tuning sort;
  scan_tuning scan;
  scatter_tuning scatter;
  decoding_tuning decoding;
  expert_tuning experts;
  /// Rows with LoRA padding start at a multiple of this many elements, as the fastest GEMMs need.
  i64 row_alignment;
  /// A gated MLP's width is padded to a multiple of this, which vector loads and tensor cores need.
  i64 width_multiple;
  /// The most bytes that the planner leaves to libraries and to fragmentation.
  std::size_t most_reserved;

  /// What a plan may use of so many free bytes.
  constexpr std::size_t plannable(std::size_t free) const {
    return free - (free / 16 < most_reserved ? free / 16 : most_reserved);
  }
};

/// A CPU has few threads, and its work should stay in the cache. Its scans are cut only to keep
/// rounding errors from accumulating, at the price of a second pass.
inline constexpr backend_tuning cpu_tuning{
    .attention = {.flash = true, .block = 64, .scores = 1 << 12, .waste = 16},
    .loss = {.rows = 1024,
             .epilogue_rows = 1024,
             .trained_rows = 1024,
             .trained_f32_rows = 1024,
             .has_epilogue = false,
             .unfused_slab = 2048},
    .sort = {.segment = 65536, .max_k = 256, .min_ratio = 8},
    .scan = {.last_axis_span = 1 << 18, .span = 1 << 13},
    .scatter = {.sort_from = 0, .embedding_teams = 16},
    .decoding = {.plain_rows = 64,
                 .quantized_rows = 64,
                 .indexed_groups = 1 << 16,
                 .keys = 256,
                 .units = 64,
                 .prompt_tokens = 1024},
    .experts = {.most_block_rows = 0, .scratch_bytes = std::size_t{64} << 20},
    .row_alignment = 16,
    .width_multiple = 1,
    .most_reserved = 0};

/// A GPU needs many threads in each launch.
inline constexpr backend_tuning gpu_tuning{
    .attention = {.flash = false, .block = 256, .scores = 1 << 20, .waste = 160},
    .loss = {.rows = 1536,
             .epilogue_rows = 2048,
             .trained_rows = 4096,
             .trained_f32_rows = 2048,
             .has_epilogue = true},
    .sort = {.segment = 64, .max_k = 8, .min_ratio = 1},
    .scan = {.last_axis_span = 2048, .span = 64},
    .scatter = {.sort_from = 33, .embedding_teams = 512},
    .decoding = {.plain_rows = 0,
                 .quantized_rows = 16,
                 .indexed_groups = 224,
                 .keys = 64,
                 .units = 396,
                 .prompt_tokens = 4096},
    .experts = {.most_block_rows = 512, .scratch_bytes = std::size_t{1} << 30},
    .row_alignment = 64,
    .width_multiple = 8,
    .most_reserved = std::size_t{1} << 30};

}  // namespace berth::detail
