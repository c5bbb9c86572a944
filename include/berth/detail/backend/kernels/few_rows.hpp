// The skinny GEMM of decoding, which reads weights in their stored format and never dequantizes to
// memory. This file has the arguments; each back end has its own loop.
#pragma once

#include <berth/detail/backend/kernels/dispatch.hpp>
#include <berth/detail/math/codes.hpp>

namespace berth::detail {

/// [outputs, inputs], plain or quantized. With experts it is a uniform stack.
struct few_rows_weight {
  i64 outputs = 0;
  matrix_view plain{};
  coded_matrix codes{};
  host_decoders host{};
};

/// Adjacent rows of x and y that share their matrices.
struct row_group {
  i64 expert, first, rows;
};

/// y = x W', or y += that, with sums in float. The weights' outputs lie side by side in y. x and y
/// each have any floating-point type.
struct few_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "few rows";
  static constexpr bool by_row = true;
  static constexpr int most_weights = 3;

  matrix_view x, y;
  bool accumulate;
  i64 rows;  ///< with experts, the tokens; only the device knows each group's rows
  i64 inputs;
  weight_coding coding = weight_coding::plain;
  int count = 0;
  few_rows_weight weights[most_weights]{};
  dispatch_table experts{};
  i64 slots = 0;  ///< of `experts`, or 0 without any

  BERTH_HOST_DEVICE grid extent() const { return {groups() * tiles(1), inputs, rows}; }

  BERTH_HOST_DEVICE i64 groups() const { return larger<i64>(slots, 1); }

  /// A slot without an expert has no rows.
  BERTH_HOST_DEVICE row_group group_at(i64 index) const {
    if (slots == 0) return {0, 0, rows};
    const i64 expert = experts.expert_in[index];
    if (expert < 0) return {0, 0, 0};
    return {expert, experts.first_row[expert],
            experts.first_row[expert + 1] - experts.first_row[expert]};
  }

  /// The number of tiles of `outputs` that cover the weights. Each weight starts a new tile.
  BERTH_HOST_DEVICE i64 tiles(i64 outputs) const {
    i64 all = 0;
    for (int i = 0; i < count; ++i) all += divide_up(weights[i].outputs, outputs);
    return all;
  }

  struct tile {
    int weight;
    i64 first_output;  ///< in that weight
    i64 first_column;  ///< of y
  };

  BERTH_HOST_DEVICE tile tile_at(i64 index, i64 outputs) const {
    tile own{0, index * outputs, 0};
    for (; own.first_output >= weights[own.weight].outputs; ++own.weight) {
      own.first_output -= round_up(weights[own.weight].outputs, outputs);
      own.first_column += weights[own.weight].outputs;
    }
    own.first_column += own.first_output;
    return own;
  }

  BERTH_HOST_DEVICE void store(i64 row, i64 column, float sum) const {
    const view to = y.row(row) + column;
    to.set_number(0, sum + (accumulate ? to.number(0) : 0));
  }
};

}  // namespace berth::detail
