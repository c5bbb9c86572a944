// The kernels around attention's products: padding rows to one length, and the softmax.
#pragma once

#include <berth/backend/kernel.hpp>
#include <berth/math/scalar.hpp>

namespace berth::detail {

/// One row's tokens among all that lie end to end.
struct row_span {
  i64 first = 0, length = 0;
};

/// Copies some rows of several arrays to [groups, rows, length, span], with zeros after each row's
/// end, or copies them back. A token's values are `groups` runs of `span`.
struct pad_rows_kernel : pack_kernel {
  static constexpr const char* name = "pad rows";
  static constexpr int most_operands = 5;

  struct operand {
    matrix_view packed{};
    view padded{};
    i64 span = 0;
  };

  operand operands[most_operands];
  const row_span* spans = nullptr;
  i64 rows = 0, length = 0, groups = 1, widest = 0;
  bool back = false;

  BERTH_HOST_DEVICE grid extent() const { return {rows * length * groups, widest, 2}; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    BERTH_UNROLL
    for (operand& each : operands) {
      list_rows(f, each.packed);
      f(each.padded, each.span);
    }
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 slot = item / groups;
    const i64 group = item - slot * groups;
    const i64 row = slot / length;
    const i64 position = slot - row * length;
    const bool real = position < spans[row].length;
    if (back && !real) return;
    const i64 token = real ? spans[row].first + position : 0;
    BERTH_UNROLL
    for (const operand& each : operands) {
      const i64 rest = each.span - column;
      if (rest <= 0) continue;
      const view packed = each.packed.row(token) + (group * each.span + column);
      const view padded = each.padded + ((group * rows * length + slot) * each.span + column);
      team.store(back ? packed : padded, rest, team.load(back ? padded : packed, real ? rest : 0));
    }
  }
};

/// The causal softmax of a block of scores, laid out as [key-value head, row, query, group, key],
/// and with `d_probabilities` its backward too.
struct attention_softmax_kernel : row_kernel {
  static constexpr const char* name = "attention softmax";
  matrix_view scores;  ///< float, and overwritten
  matrix_view probabilities;
  matrix_view d_probabilities;  ///< float
  matrix_view d_scores;
  i64 queries, group;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    // The block's last query sees every key.
    const i64 visible = size.columns - (queries - 1 - row / group % queries);
    const view line = scores.row(row);
    float max = -infinity;
    for (i64 at = team.first(); at < visible; at += team.step()) {
      max = larger(max, fold(team.load(line + at, visible - at, -infinity), larger_value{}));
    }
    max = team.reduce(max, larger_value{});
    float sum = 0;
    float expected = 0;
    for (i64 at = team.first(); at < visible; at += team.step()) {
      const auto e = each([max](float s) { return fast_exponential(s - max); },
                          team.load(line + at, visible - at, -infinity));
      team.store(line + at, visible - at, e);
      sum += total(e);
      if (d_probabilities)
        expected += dot(e, team.load(d_probabilities.row(row) + at, visible - at));
    }
    const float share = 1 / team.reduce(sum, add_values{});
    if (d_probabilities) expected = team.reduce(expected, add_values{}) * share;
    for (i64 at = team.first(); at < size.columns; at += team.step()) {
      const i64 seen = larger<i64>(visible - at, 0);
      const auto p = scaled(team.load(line + at, seen), share);
      team.store(probabilities.row(row) + at, size.columns - at, p);
      if (!d_probabilities) continue;
      team.store(d_scores.row(row) + at, size.columns - at,
                 each([expected](float x, float g) { return x * (g - expected); }, p,
                      team.load(d_probabilities.row(row) + at, seen)));
    }
  }
};

}  // namespace berth::detail
