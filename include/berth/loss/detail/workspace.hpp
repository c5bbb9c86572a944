// Chooses the fused loss's chunk size, so that its scratch fits the workspace.
#pragma once

#include <berth/base/error.hpp>
#include <berth/detail/backend/kernels/epilogue.hpp>
#include <berth/detail/backend/tuning.hpp>

namespace berth::detail {

struct fused_problem {
  i64 rows = 0, depth = 0, vocabulary = 0;
  dtype type = dtype::f32;
  bool epilogue = false;                    ///< the path; otherwise the row pass
  bool compacted = false;                   ///< the rows that count are gathered first
  bool d_hidden = false, d_weight = false;  ///< which gradients are wanted
  i64 teacher_depth = 0, teacher_size = 0;  ///< of a divergence; the second is an element's bytes
};

/// At most `rows` by `columns` logits exist at a time.
struct chunk_plan {
  i64 rows = 0, columns = 0;
  /// The epilogue is a pass of its own over each slab, after a plain GEMM with a float result.
  bool unfused_epilogue = false;
  /// The logits are kept at the end of dW's buffer, if that has room for them twice.
  bool inside_d_weight = false;

  /// cuBLAS's fast kernels need aligned rows. Its fastest also need a multiple of 8 columns.
  i64 stride() const { return round_up(columns, 64); }
};

/// Layout of the epilogue's per-row statistics: one [lines, rows] array of 4-byte values. Each
/// member is the first line of the `epilogue_chunk` member of that name.
struct epilogue_lines {
  static constexpr i64 labels = 0, label_logits = 1, offsets = 2, redo = 3, sums = 4;
  i64 peaks, count;

  /// `columns` is the width of a vocabulary slab.
  epilogue_lines(const fused_problem& problem, i64 columns)
      : peaks(sums + divide_up(problem.vocabulary, epilogue_tile)),
        count(peaks + divide_up(columns, epilogue_tile)) {}
};

/// The scratch bytes that each row of a chunk needs.
inline i64 row_bytes(const fused_problem& problem, i64 columns) {
  const i64 hidden_row = round_up(problem.depth, 8) * size_of(problem.type);
  i64 bytes = chunk_plan{.rows = 1, .columns = columns}.stride() * size_of(problem.type) +
              (problem.compacted ? hidden_row : 0);
  bytes += problem.teacher_size * (chunk_plan{.rows = 1, .columns = columns}.stride() +
                                   (problem.compacted ? round_up(problem.teacher_depth, 8) : 0));
  if (!problem.epilogue)
    return bytes + size_of(problem.type) + (problem.compacted && problem.d_hidden ? hidden_row : 0);
  bytes += 4 * epilogue_lines(problem, columns).count;
  return bytes + (problem.d_hidden ? 4 * round_up(problem.depth, 8) : 0) +
         (problem.d_weight ? hidden_row : 0);
}

/// The size of equal pieces of `whole`, at most `most`, and a multiple of `step` where that fits.
inline i64 even_pieces(i64 whole, i64 most, i64 step) {
  if (most >= whole || most < step) return smaller(most, whole);
  return round_up(divide_up(whole, divide_up(whole, most / step * step)), step);
}

/// Chunks have the rows that `tuning` asks for, or fewer if their scratch would exceed
/// `budget_bytes`. A budget of 0 means no limit.
inline chunk_plan plan_chunks(const char* operation, const fused_problem& problem,
                              const backend_tuning& tuning, std::size_t budget_bytes) {
  const i64 budget = budget_bytes == 0
                         ? i64{1} << 62
                         : static_cast<i64>(smaller(budget_bytes, std::size_t{1} << 62));
  const loss_tuning& most = tuning.loss;
  i64 rows = problem.epilogue ? most.epilogue_rows : most.rows;
  if (problem.d_weight)
    rows = problem.type == dtype::f32 ? most.trained_f32_rows : most.trained_rows;
  rows = larger<i64>(1, smaller(rows, problem.rows));

  // Only dW needs whole rows of exponentials. Without it, narrower slabs cost less than fewer rows.
  i64 columns = problem.vocabulary;
  if (problem.epilogue && !problem.d_weight && rows * row_bytes(problem, columns) > budget) {
    const i64 each_tile = epilogue_tile * size_of(problem.type) + 4;
    const auto tiles_within = [&](i64 count) {
      return (budget / count - row_bytes(problem, 0)) / each_tile;
    };
    while (rows > 1 && tiles_within(rows) * epilogue_tile < rows) rows /= 2;
    columns =
        even_pieces(columns, larger<i64>(1, tiles_within(rows)) * epilogue_tile, epilogue_tile);
  }
  const i64 one_row = row_bytes(problem, columns);
  require(one_row <= budget, operation, ": workspace_bytes is ", budget,
          ", but a single row needs ", one_row);
  return {.rows = even_pieces(larger<i64>(problem.rows, 1), smaller(rows, budget / one_row),
                              problem.epilogue ? 256 : 128),
          .columns = columns};
}

/// A plan for less memory than one chunk of logits, which is what a compiler's fusion needs for a
/// small batch. With a frozen head, `problem` may move to the epilogue path if `may_choose`.
inline chunk_plan with_least_memory(chunk_plan plan, fused_problem& problem,
                                    const backend_tuning& tuning, bool may_choose) {
  plan.inside_d_weight = problem.d_weight && plan.rows == problem.rows;
  const i64 slab = tuning.loss.unfused_slab;
  if (problem.d_weight || !may_choose || slab == 0 || problem.vocabulary < 4 * slab) return plan;
  problem.epilogue = plan.unfused_epilogue = true;
  plan.columns = even_pieces(problem.vocabulary, slab, epilogue_tile);
  return plan;
}

}  // namespace berth::detail
