// The kernels of RMSNorm, RoPE, SwiGLU, dropout and attention's softmax. All their arrays are
// dense.
#pragma once

#include <berth/backend/kernel.hpp>
#include <berth/math/elementwise.hpp>
#include <berth/math/layers.hpp>

namespace berth::detail {

struct rms_norm_kernel : row_kernel {
  static constexpr const char* name = "rms norm";
  view x, weight, y;
  grid size;
  float epsilon;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    float squares = 0;
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = team.load(x + (row * n + at), n - at);
      squares += dot(values, values);
    }
    const float scale = inverse_rms(team.reduce(squares, add_values{}), n, epsilon);
    for (i64 at = team.first(); at < n; at += team.step()) {
      team.store(y + (row * n + at), n - at,
                 each([scale](float value, float w) { return value * scale * w; },
                      team.load(x + (row * n + at), n - at), team.load(weight + at, n - at)));
    }
  }
};

struct rms_norm_backward_kernel : row_kernel {
  static constexpr const char* name = "rms norm backward";
  view x, weight, dy;
  view dx;  ///< optional
  bool accumulate;
  view weight_terms;  ///< optional; its rows add up to the weight's gradient
  grid size;
  float epsilon;

  struct sums {
    float squares = 0, alignment = 0;
  };

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    const auto fetch = [&](view from, i64 at) { return team.load(from + (row * n + at), n - at); };
    sums mine;
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = fetch(x, at);
      mine.squares += dot(values, values);
      mine.alignment +=
          dot(values, each(multiply_values{}, fetch(dy, at), team.load(weight + at, n - at)));
    }
    const sums all = team.reduce(mine, [](sums a, sums b) {
      return sums{a.squares + b.squares, a.alignment + b.alignment};
    });
    const float scale = inverse_rms(all.squares, n, epsilon);
    const float along = all.alignment * scale * scale / static_cast<float>(n);
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = fetch(x, at);
      const auto upstream = fetch(dy, at);
      if (weight_terms)
        team.store(weight_terms + (row * n + at), n - at,
                   scaled(each(multiply_values{}, values, upstream), scale));
      if (!dx) continue;
      auto g =
          each([=](float value, float up, float w) { return scale * (up * w - value * along); },
               values, upstream, team.load(weight + at, n - at));
      if (accumulate) g = each(add_values{}, g, fetch(dx, at));
      team.store(dx + (row * n + at), n - at, g);
    }
  }
};

/// table[token] = the cosines, then the sines, of position[token] * frequencies.
struct rotary_table_kernel : pack_kernel {
  static constexpr const char* name = "rotary table";
  static constexpr int host_width = 8;
  view positions, frequencies, table;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 half = size.columns;
    const auto angles = scaled(team.load(frequencies + column, half - column),
                               static_cast<float>(positions.index(row)));
    // In half turns, the device reduces a large angle without local memory.
    const auto turned = [](float angle, bool sine) {
#ifdef __CUDA_ARCH__
      const double turns = static_cast<double>(angle) * 0.3183098861837907;
      const auto rest = static_cast<float>(turns - 2 * rint(turns / 2));
      return sine ? sinpif(rest) : cospif(rest);
#else
      return sine ? sinf(angle) : cosf(angle);
#endif
    };
    team.store(table + (2 * row * half + column), half - column,
               each([&](float angle) { return turned(angle, false); }, angles));
    team.store(table + ((2 * row + 1) * half + column), half - column,
               each([&](float angle) { return turned(angle, true); }, angles));
  }
};

/// Turns element i of each head with element i + half. A row is one head of one token.
struct rope_kernel : pack_kernel {
  static constexpr const char* name = "rope";
  static constexpr int host_width = 32;
  view x, table, y;
  i64 heads, table_rows;
  float direction;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 half = size.columns;
    const i64 count = half - column;
    const i64 token = row / heads;
    const i64 angle = 2 * (token < table_rows ? token : token % table_rows) * half + column;
    const i64 at = 2 * row * half + column;
    const auto cosine = team.load(table + angle, count);
    const auto sine = scaled(team.load(table + (angle + half), count), direction);
    const auto low = team.load(x + at, count);
    const auto high = team.load(x + (at + half), count);
    const auto turn = [](float own, float partner, float c, float s) {
      return rotated(own, partner, c, s);
    };
    team.store(y + at, count, each(turn, low, high, cosine, sine));
    team.store(y + (at + half), count, each(turn, high, low, cosine, scaled(sine, -1)));
  }
};

/// Both gradients of y = silu(gate) * up, and y again. An output may be one of the inputs.
struct swiglu_backward_kernel : pack_kernel {
  static constexpr const char* name = "swiglu backward";
  view gate, up, dy;
  view d_gate, d_up;
  view y;  ///< optional
  i64 count;

  BERTH_HOST_DEVICE grid extent() const { return {1, count, 4}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    const i64 rest = count - at;
    const auto x = team.load(gate + at, rest);
    const auto factor = team.load(up + at, rest);
    const auto upstream = team.load(dy + at, rest);
    const auto share = each([](float value) { return logistic(value); }, x);
    const auto silu = each(multiply_values{}, x, share);
    team.store(d_gate + at, rest,
               each([](float g, float u, float value) { return g * u * silu_slope(value); },
                    upstream, factor, x));
    team.store(d_up + at, rest, each(multiply_values{}, silu, upstream));
    if (y) team.store(y + at, rest, each(multiply_values{}, silu, factor));
  }
};

/// A row's mask depends on its key and on `salt`, not on where the row stands.
struct dropout_kernel : pack_kernel {
  static constexpr const char* name = "dropout";
  view x, y;
  view keys;  ///< optional; by default the row's number
  u64 salt;
  float probability;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const u64 seed = random_bits(salt, static_cast<u64>(keys ? keys.index(row) : row));
    const i64 at = row * size.columns + column;
    const auto factors = generate<Team::width>(
        [&](int lane) { return dropout_factor(seed, column + lane, probability); });
    team.store(y + at, size.columns - column,
               each(multiply_values{}, team.load(x + at, size.columns - column), factors));
  }
};

/// The causal softmax of a block of scores, laid out as [key-value head, query, group, key], and
/// with `d_probabilities` its backward too.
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
