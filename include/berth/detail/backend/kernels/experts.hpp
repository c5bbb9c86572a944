// The kernels around the experts' GEMMs. dispatch.hpp describes the layout of their rows.
#pragma once

#include <berth/detail/backend/gemm.hpp>
#include <berth/detail/backend/kernels/dequantize.hpp>
#include <berth/detail/backend/kernels/dispatch.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// Writes the `addresses` of a `gemm_call`, and any `sizes`.
struct expert_addresses_kernel {
  BERTH_SHARED static constexpr const char* name = "expert addresses";
  static constexpr bool by_row = false;
  static constexpr int host_width = 1;

  /// An operand: either dispatched rows, or a stack of expert matrices.
  struct walk {
    view first;
    i64 row_stride = 0, matrix_stride = 0;
  };

  dispatch_table table;
  walk a, b, c;
  i64 products;
  i64 first_slot;  ///< the slot of the stack's first matrix; -1 if it holds all experts
  void** addresses;
  i64* sizes;  ///< if null, one GEMM per block of rows; otherwise one per expert
  i64 list_stride = gemm_call::list_stride(products, sizes != nullptr);

  BERTH_HOST_DEVICE grid extent() const { return {products, 1, 16}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 gemm, i64 /*column*/) const {
    i64 row = gemm * table.block, matrix = gemm;
    if (sizes == nullptr) {
      matrix = expert_at(row);
      if (first_slot >= 0) matrix = larger(table.slot_of[matrix], 0);
    } else {
      const i64 expert = first_slot >= 0 ? table.expert_in[first_slot + gemm] : gemm;
      row = expert < 0 ? 0 : table.first_row[expert];
      sizes[gemm] = expert < 0 ? 0 : table.first_row[expert + 1] - row;
    }
    const auto at = [&](const walk& x) {
      return (x.first + (row * x.row_stride + matrix * x.matrix_stride)).data;
    };
    addresses[gemm] = at(a);
    addresses[list_stride + gemm] = at(b);
    addresses[2 * list_stride + gemm] = at(c);
  }

  /// The expert that owns `row`. Unused rows get the last expert, and their results are never read.
  BERTH_HOST_DEVICE i64 expert_at(i64 row) const {
    i64 low = 0;
    for (i64 high = table.experts; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (table.first_row[middle] <= row ? low : high) = middle;
    }
    return low;
  }
};

/// Copies a window of a plain stack, and converts it to the type of `out`.
struct copy_experts_kernel {
  BERTH_SHARED static constexpr const char* name = "copy experts";
  static constexpr bool by_row = false;
  view from;
  i64 rows, columns;  ///< of a whole matrix
  stack_window window;
  matrix_view out;

  BERTH_HOST_DEVICE grid extent() const { return window.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 expert = window.expert_of(item / window.size.rows);
    if (expert < 0) return;
    const i64 row = expert * rows + window.top + item % window.size.rows;
    const i64 count = window.size.columns - column;
    team.store(out.row(item) + column, count,
               team.load(from + (row * columns + window.left + column), count));
  }
};

/// Sums the partial weight gradients of each expert's blocks.
struct sum_blocks_kernel {
  BERTH_SHARED static constexpr const char* name = "sum blocks";
  static constexpr bool by_row = false;
  dispatch_table table;
  view terms;  ///< [blocks, matrix.rows, matrix.columns]
  i64 blocks;
  grid matrix;
  matrix_view sums;  ///< the first expert's
  i64 expert_stride;
  bool accumulate;

  BERTH_HOST_DEVICE grid extent() const {
    return {table.experts * matrix.rows, matrix.columns, blocks / table.experts + 1};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 expert = item / matrix.rows, row = item % matrix.rows;
    const i64 rest = matrix.columns - column;
    const view to = sums.row(row) + (expert * expert_stride + column);
    auto sum = team.load(to, accumulate ? rest : 0);
    const i64 end = table.first_row[expert + 1] / table.block;
    for (i64 block = table.first_row[expert] / table.block; block < end; ++block) {
      sum = each(add_values{}, sum,
                 team.load(terms + ((block * matrix.rows + row) * matrix.columns + column), rest));
    }
    team.store(to, rest, sum);
  }
};

/// y = silu(gate) * up * the routing weight. Weighting before the down projection means that
/// backward does not need that GEMM's result. Padding rows get zeros.
struct expert_gate_kernel {
  BERTH_SHARED static constexpr const char* name = "expert gate";
  static constexpr bool by_row = false;
  matrix_view gate, up, y;
  const int* choice_in;
  const float* weights;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, gate, up, y);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 rest = size.columns - column, choice = choice_in[row];
    auto product = generate<Team::width>([](int) { return 0.0F; });
    if (choice >= 0) {
      product =
          each([w = weights[choice]](float x, float u) { return x * logistic(x) * u * w; },
               team.load(gate.row(row) + column, rest), team.load(up.row(row) + column, rest));
    }
    team.store(y.row(row) + column, rest, product);
  }
};

/// Overwrites gate and up with their gradients. `y` enters as dy, and leaves as the recomputed y.
struct expert_gate_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "expert gate backward";
  static constexpr bool by_row = true;
  matrix_view gate, up, y;
  const int* choice_in;
  const float* weights;
  float* d_weights;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, gate, up, y);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 choice = choice_in[row];
    const float weight = choice >= 0 ? weights[choice] : 0;
    float slope = 0;
    for (i64 at = team.first(); at < size.columns; at += team.step()) {
      const i64 rest = size.columns - at;
      const auto load = [&](matrix_view from) {
        return choice >= 0 ? team.load(from.row(row) + at, rest)
                           : generate<Team::width>([](int) { return 0.0F; });
      };
      const auto x = load(gate), factor = load(up), upstream = load(y);
      const auto sigmoid = each([](float value) { return logistic(value); }, x);
      const auto activated = each(multiply_values{}, x, sigmoid);
      const auto product = each(multiply_values{}, activated, factor);
      const auto weighted = scaled(upstream, weight);
      slope += dot(upstream, product);
      team.store(
          gate.row(row) + at, rest,
          each([](float g, float u, float v, float s) { return g * u * gate_curve{}.slope(v, s); },
               weighted, factor, x, sigmoid));
      team.store(up.row(row) + at, rest, each(multiply_values{}, weighted, activated));
      team.store(y.row(row) + at, rest, scaled(product, weight));
    }
    slope = team.reduce(slope, add_values{});
    if (team.leader() && choice >= 0) d_weights[choice] = slope;
  }
};

}  // namespace berth::detail
