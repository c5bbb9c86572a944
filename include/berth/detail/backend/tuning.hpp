// The sizes at which the shared code cuts its work for a back end. None of them changes a result
// by more than rounding.
#pragma once

#include <berth/base/detail/config.hpp>

#include <cstddef>

namespace berth::detail {

struct attention_tuning {
  bool flash;  ///< it runs the flash kernels for CPUs; the rest is for the blocked path
  i64 block;   ///< queries at a time
  i64 scores;  ///< of one head at a time, unless a single row needs more
  i64 waste;   ///< tokens of padding that cost as much as the launches of one more batch
};

/// Rows in a chunk of the fused loss. Taller chunks take more memory, and make the GEMMs no faster.
struct loss_tuning {
  i64 rows;           ///< on the row pass, with a frozen head
  i64 epilogue_rows;  ///< on the epilogue path, with a frozen head
  i64 trained_rows;   ///< with a trained 16-bit head, as each chunk adds to all of its gradient
  i64 trained_f32_rows;
  bool has_epilogue;  ///< some devices choose the epilogue path unasked, so a plan allows for it
};

/// A thread sorts one segment of a row by insertion, and the segments are then merged.
struct sort_tuning {
  i64 segment;
  /// If only a few elements are wanted, most are never inserted, and a segment can be longer.
  i64 selecting_segment;
  i64 few;         ///< the most elements that count as a few
  i64 few_one_in;  ///< if not 0, a few are also at most one in so many of the row
  i64 radix_from;  ///< rows of this length are sorted by radix instead; 0 for never
};

/// Elements that one thread of a running sum adds in a row.
struct scan_tuning {
  i64 last_axis_span;
  i64 span;
};

struct scatter_tuning {
  i64 sort_from;        ///< so many indices are sorted first, not walked by one thread; 0 for never
  i64 embedding_teams;  ///< that share the rows of an embedding's gradient; a power of two
};

struct decoding_tuning {
  /// The most rows that berth's own kernel multiplies with such a weight. More go to BLAS.
  i64 plain_rows, quantized_rows;
  /// Attention splits the keys until it has about `units` of work, but not below `keys` a split.
  i64 keys, units;
  i64 prompt_tokens;  ///< in one pass over prompts, unless a single prompt has more
};

struct expert_tuning {
  /// Each expert's rows are padded to whole blocks of up to so many. 0 if `gemm` takes `sizes`.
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
  /// Rows with a margin start at a multiple of so many elements, as the fastest GEMMs need.
  i64 row_alignment;
  /// A gated MLP's width is padded to a multiple of this, which vector loads and tensor cores need.
  i64 width_multiple;
  /// The most bytes that the planner leaves to libraries and to the gaps in the pool.
  std::size_t most_reserved;
};

/// A CPU has few threads, and its work should stay in the cache. Its scans are cut only to keep
/// rounding errors from piling up, at the price of a second pass.
inline constexpr backend_tuning cpu_tuning{
    .attention = {.flash = true, .block = 64, .scores = 1 << 12, .waste = 16},
    .loss = {.rows = 1024,
             .epilogue_rows = 1024,
             .trained_rows = 1024,
             .trained_f32_rows = 1024,
             .has_epilogue = false},
    .sort =
        {.segment = 16, .selecting_segment = 65536, .few = 256, .few_one_in = 8, .radix_from = 256},
    .scan = {.last_axis_span = 1 << 18, .span = 1 << 13},
    .scatter = {.sort_from = 0, .embedding_teams = 16},
    .decoding =
        {.plain_rows = 64, .quantized_rows = 64, .keys = 256, .units = 64, .prompt_tokens = 1024},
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
    .sort = {.segment = 8, .selecting_segment = 64, .few = 8, .few_one_in = 0, .radix_from = 0},
    .scan = {.last_axis_span = 64, .span = 64},
    .scatter = {.sort_from = 33, .embedding_teams = 512},
    .decoding =
        {.plain_rows = 0, .quantized_rows = 16, .keys = 64, .units = 396, .prompt_tokens = 4096},
    .experts = {.most_block_rows = 512, .scratch_bytes = std::size_t{1} << 30},
    .row_alignment = 64,
    .width_multiple = 8,
    .most_reserved = std::size_t{1} << 30};

}  // namespace berth::detail
