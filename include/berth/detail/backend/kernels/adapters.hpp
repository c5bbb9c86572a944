// The kernels of LoRA adapters whose layers share an input. See nn/detail/adapters.hpp.
#pragma once

#include <berth/detail/backend/kernels/dropout.hpp>

namespace berth::detail {

/// Where one adapter lies among the stacked ones. A rank of 0 stands for no adapter.
struct adapter_place {
  i64 first_rank = 0, rank = 0;
  i64 first_output = 0, outputs = 0;
};

/// Rounds the adapters' matrices to the layers' type, and stacks them: the A's one below the other,
/// and the scaled B's along a diagonal. All else is 0.
struct stack_adapters_kernel {
  BERTH_SHARED static constexpr const char* name = "stack adapters";
  static constexpr bool by_row = false;
  static constexpr int host_width = 16;

  struct source {
    adapter_place place{};
    const float* a = nullptr;
    const float* b = nullptr;
    float scale = 0;
  };

  source sources[most_siblings];
  matrix_view a{}, second_a{};  ///< [depth, inputs]; the second is optional
  matrix_view b{}, second_b{};  ///< [outputs, depth]
  i64 depth = 0, inputs = 0, outputs = 0;
  i64 source_inputs = 0;  ///< the columns of each A; further ones are zeros

  /// The grid has the rows of B, and then those of A, cut into pieces as long as B's.
  BERTH_HOST_DEVICE i64 pieces() const { return divide_up(inputs, depth); }
  BERTH_HOST_DEVICE grid extent() const { return {outputs + depth * pieces(), depth}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 at) const {
    const bool of_b = item < outputs;
    const i64 row = of_b ? item : (item - outputs) / pieces();
    const i64 column = of_b ? at : (item - outputs) % pieces() * depth + at;
    const i64 count = of_b ? depth - at : smaller(depth - at, inputs - column);
    if (count <= 0) return;
    pack<float, Team::width> values{};
    for (const source& own : sources) {
      const adapter_place& place = own.place;
      const i64 own_row = row - (of_b ? place.first_output : place.first_rank);
      if (own_row < 0 || own_row >= (of_b ? place.outputs : place.rank)) continue;
      const i64 width = of_b ? place.rank : source_inputs;
      const float* from = (of_b ? own.b : own.a) + own_row * width;
      const i64 first = of_b ? column - place.first_rank : column;
      values = generate<Team::width>([&](int lane) {
        const i64 index = first + lane;
        return index >= 0 && index < width ? from[index] * (of_b ? own.scale : 1) : 0.0F;
      });
    }
    team.store((of_b ? b : a).row(row) + column, count, values);
    if (second_a) team.store((of_b ? second_b : second_a).row(row) + column, count, values);
  }
};

/// What adapters with dropout give their input's gradient: the sum of mask * (d_reduced A). As
/// GEMMs, each term would be written to memory and read back to be masked. A thread takes several
/// rows, so that a pack of A serves them all.
struct dropped_product_kernel {
  BERTH_SHARED static constexpr const char* name = "dropped product";
  static constexpr bool by_row = false;
  static constexpr int host_width = 16;
  static constexpr int rows_at_once = 4;
  /// Beyond this rank, tensor cores save more than the second pass over memory costs.
  static constexpr i64 most_rank = 32;

  struct term {
    adapter_place place{};
    dropout_rule rule{};
  };

  term terms[most_siblings];
  int count = 0;
  view keys{};
  matrix_view d_reduced{}, a{}, dx{};
  bool accumulate = false;
  i64 rows = 0, columns = 0;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(rows, rows_at_once), columns, 64}; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, d_reduced, a, dx);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    using values = pack<float, Team::width>;
    const i64 rest = columns - column;
    // Rows past the end repeat the last one, and are not stored.
    const auto row =
        generate<rows_at_once>([&](int i) { return smaller(item * rows_at_once + i, rows - 1); });
    auto sums =
        each([&](i64 own) { return team.load(dx.row(own) + column, accumulate ? rest : 0); }, row);
    BERTH_NO_UNROLL
    for (int t = 0; t < count; ++t) {
      const term own = sibling(terms, t);
      pack<values, rows_at_once> products{};
      for (i64 k = own.place.first_rank; k < own.place.first_rank + own.place.rank; ++k) {
        const values line = team.load(a.row(k) + column, rest);
        BERTH_UNROLL
        for (int i = 0; i < rows_at_once; ++i) {
          const float factor = d_reduced.row(row[i]).number(k);
          products[i] =
              each([factor](float sum, float x) { return sum + factor * x; }, products[i], line);
        }
      }
      BERTH_UNROLL
      for (int i = 0; i < rows_at_once; ++i)
        sums[i] = each(add_values{}, sums[i], own.rule.apply(products[i], keys, row[i], column));
    }
    BERTH_UNROLL
    for (int i = 0; i < rows_at_once; ++i) {
      if (item * rows_at_once + i < rows) team.store(dx.row(row[i]) + column, rest, sums[i]);
    }
  }
};

}  // namespace berth::detail
