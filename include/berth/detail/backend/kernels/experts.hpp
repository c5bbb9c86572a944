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

/// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct gate_rule {
  gate_curve curve;
  float limit, up_offset;
  bool interleaved;  ///< `gate` has both: gates in its even columns, and up in the odd ones

  template <int Width>
  struct packs {
    pack<float, Width> gate, up;
  };

  // NaN passes both.
  BERTH_HOST_DEVICE float capped(float x) const { return x > limit ? limit : x; }
  BERTH_HOST_DEVICE float factor(float u) const {
    return (u < -limit ? -limit : capped(u)) + up_offset;
  }

  /// `gate` and `up` are the starts of a row.
  template <class Team>
  BERTH_HOST_DEVICE packs<Team::width> load(const Team& team, view gate, view up, i64 column,
                                            i64 rest) const {
    constexpr int width = Team::width;
    if (!interleaved) return {team.load(gate + column, rest), team.load(up + column, rest)};
    const auto low = team.load(gate + 2 * column, 2 * rest);
    const auto high = team.load(gate + (2 * column + width), larger<i64>(2 * rest - width, 0));
    pack<float, 2 * width> both;
    BERTH_UNROLL
    for (int lane = 0; lane < width; ++lane) {
      both[lane] = low[lane];
      both[width + lane] = high[lane];
    }
    return {generate<width>([&](int lane) { return both[2 * lane]; }),
            generate<width>([&](int lane) { return both[2 * lane + 1]; })};
  }

  template <class Team>
  BERTH_HOST_DEVICE void store(const Team& team, view gate, view up, i64 column, i64 rest,
                               const packs<Team::width>& values) const {
    constexpr int width = Team::width;
    if (!interleaved) {
      team.store(gate + column, rest, values.gate);
      return team.store(up + column, rest, values.up);
    }
    pack<float, 2 * width> both;
    BERTH_UNROLL
    for (int lane = 0; lane < width; ++lane) {
      both[2 * lane] = values.gate[lane];
      both[2 * lane + 1] = values.up[lane];
    }
    team.store(gate + 2 * column, 2 * rest, generate<width>([&](int lane) { return both[lane]; }));
    if (2 * rest <= width) return;
    team.store(gate + (2 * column + width), 2 * rest - width,
               generate<width>([&](int lane) { return both[width + lane]; }));
  }
};

/// y = the gated product * the routing weight. Weighting before the down projection means that
/// backward does not need that GEMM's result. Padding rows get zeros.
struct expert_gate_kernel {
  BERTH_SHARED static constexpr const char* name = "expert gate";
  static constexpr bool by_row = false;
  matrix_view gate, up, y;
  gate_rule rule;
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
      const auto in = rule.load(team, gate.row(row), up.row(row), column, rest);
      product = each(
          [own = rule, w = weights[choice]](float x, float u) {
            return own.capped(x) * own.curve.share(own.capped(x)) * own.factor(u) * w;
          },
          in.gate, in.up);
    }
    team.store(y.row(row) + column, rest, product);
  }
};

/// Overwrites gate and up with their gradients. `y` enters as dy, and leaves as the recomputed y.
struct expert_gate_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "expert gate backward";
  static constexpr bool by_row = true;
  matrix_view gate, up, y;
  gate_rule rule;
  const int* choice_in;
  const float* weights;
  matrix_view through_bias;  ///< optional: a column that is added to `d_weights`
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
    const gate_rule own = rule;
    float slope = 0;
    for (i64 at = team.first(); at < size.columns; at += team.step()) {
      const i64 rest = size.columns - at;
      gate_rule::packs<Team::width> in{};
      pack<float, Team::width> upstream{};
      if (choice >= 0) {
        in = own.load(team, gate.row(row), up.row(row), at, rest);
        upstream = team.load(y.row(row) + at, rest);
      }
      const auto x = each([own](float value) { return own.capped(value); }, in.gate);
      const auto factor = each([own](float value) { return own.factor(value); }, in.up);
      const auto share = each([own](float value) { return own.curve.share(value); }, x);
      const auto activated = each(multiply_values{}, x, share);
      const auto product = each(multiply_values{}, activated, factor);
      const auto weighted = scaled(upstream, weight);
      slope += dot(upstream, product);
      const auto d_gate = [own](float g, float u, float v, float s) {
        const float unclamped = g * u * own.curve.slope(v, s);
        return v > own.limit ? 0.0F : unclamped;
      };
      const auto d_up = [own](float g, float a, float u) {
        const float unclamped = g * a;
        return fabsf(u) > own.limit ? 0.0F : unclamped;
      };
      own.store(
          team, gate.row(row), up.row(row), at, rest,
          {each(d_gate, weighted, factor, in.gate, share), each(d_up, weighted, activated, in.up)});
      team.store(y.row(row) + at, rest, scaled(product, weight));
    }
    slope = team.reduce(slope, add_values{});
    if (team.leader() && choice >= 0)
      d_weights[choice] = slope + (through_bias ? through_bias.row(row).number(0) : 0.0F);
  }
};

}  // namespace berth::detail
