// The kernels of RMSNorm, RoPE and the gates. Unless a comment says otherwise, an output may be one
// of the inputs.
#pragma once

#include <berth/detail/backend/kernels/dropout.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// Finds the rows of [tokens, heads, columns], in arrays that may have gaps between their tokens.
struct head_row {
  BERTH_HOST_DEVICE head_row(i64 row, i64 heads, i64 columns)
      : token(heads == 1 ? row : row / heads), skipped((row - token * heads) * columns) {}

  BERTH_HOST_DEVICE view in(matrix_view x, i64 column) const {
    return x.row(token) + (skipped + column);
  }

  i64 token, skipped;
};

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> shifted(const pack<float, Width>& values, float offset) {
  return each([offset](float value) { return offset + value; }, values);
}

/// y = added + x / rms(x) * (offset + weight)
struct rms_norm_kernel {
  BERTH_SHARED static constexpr const char* name = "rms norm";
  static constexpr bool by_row = true;
  matrix_view x;
  view weight;
  matrix_view y;
  matrix_view copy;   ///< optional; gets x
  matrix_view added;  ///< optional
  dropped_copies dropped;
  i64 heads;
  grid size;
  float epsilon, offset;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, x, y, copy, added);
    f(weight, 0);
    dropped.list_operands(f);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    const head_row own(row, heads, n);
    float squares = 0;
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = team.load(own.in(x, at), n - at);
      squares += dot(values, values);
      if (copy) team.store(own.in(copy, at), n - at, values);
    }
    const float scale = inverse_rms(team.reduce(squares, add_values{}), n, epsilon);
    for (i64 at = team.first(); at < n; at += team.step()) {
      auto result =
          each([scale](float value, float w) { return value * scale * w; },
               team.load(own.in(x, at), n - at), shifted(team.load(weight + at, n - at), offset));
      if (added) result = each(add_values{}, result, team.load(own.in(added, at), n - at));
      team.store(own.in(y, at), n - at, result);
      dropped.store(team, row, at, n - at, result);
    }
  }
};

struct rms_norm_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "rms norm backward";
  static constexpr bool by_row = true;
  matrix_view x;
  view weight;
  matrix_view dy;
  matrix_view dx;       ///< optional
  matrix_view added;    ///< optional; a gradient that has reached x by another way
  float* weight_terms;  ///< optional and dense; its rows add up to the weight's gradient
  i64 heads;
  grid size;
  float epsilon, offset;

  struct sums {
    float squares = 0, alignment = 0;
  };

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, x, dy, dx, added);
    f(weight, 0);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    const head_row own(row, heads, n);
    const auto fetch = [&](matrix_view from, i64 at) {
      return team.load(own.in(from, at), n - at);
    };
    const auto factors = [&](i64 at) { return shifted(team.load(weight + at, n - at), offset); };
    sums mine;
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = fetch(x, at);
      mine.squares += dot(values, values);
      mine.alignment += dot(values, each(multiply_values{}, fetch(dy, at), factors(at)));
    }
    const sums all = team.reduce(mine, [](sums a, sums b) {
      return sums{a.squares + b.squares, a.alignment + b.alignment};
    });
    const float scale = inverse_rms(all.squares, n, epsilon);
    const float along = all.alignment * scale * scale / static_cast<float>(n);
    for (i64 at = team.first(); at < n; at += team.step()) {
      const auto values = fetch(x, at);
      const auto upstream = fetch(dy, at);
      if (weight_terms != nullptr)
        team.store({weight_terms + (row * n + at), dtype::f32}, n - at,
                   scaled(each(multiply_values{}, values, upstream), scale));
      if (!dx) continue;
      auto g =
          each([=](float value, float up, float w) { return scale * (up * w - value * along); },
               values, upstream, factors(at));
      if (added) g = each(add_values{}, g, fetch(added, at));
      team.store(own.in(dx, at), n - at, g);
    }
  }
};

/// table[token] = the cosines, then the sines, of position[token] * frequencies.
struct rotary_table_kernel {
  BERTH_SHARED static constexpr const char* name = "rotary table";
  static constexpr bool by_row = false;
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
    const auto wave = [](float angle, bool sine) {
#ifdef __CUDA_ARCH__
      const double turns = static_cast<double>(angle) * 0.3183098861837907;
      const auto rest = static_cast<float>(turns - 2 * rint(turns / 2));
      return sine ? sinpif(rest) : cospif(rest);
#else
      return sine ? sinf(angle) : cosf(angle);
#endif
    };
    team.store(table + (2 * row * half + column), half - column,
               each([&](float angle) { return wave(angle, false); }, angles));
    team.store(table + ((2 * row + 1) * half + column), half - column,
               each([&](float angle) { return wave(angle, true); }, angles));
  }
};

/// Applies RoPE to element i and element i + half of each head. A row is one head of one token.
struct rope_kernel {
  BERTH_SHARED static constexpr const char* name = "rope";
  static constexpr bool by_row = false;
  static constexpr int host_width = 32;
  matrix_view x;
  float* table;
  matrix_view y;
  i64 heads, head_size, table_rows;
  float direction;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    f(x.first, x.stride | head_size);
    f(y.first, y.stride | head_size);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 half = size.columns;
    const i64 count = half - column;
    const head_row own(row, heads, head_size);
    const i64 table_row = own.token < table_rows ? own.token : own.token % table_rows;
    const view angles{table + (2 * table_row * half + column), dtype::f32};
    const auto low = team.load(own.in(x, column), count);
    const auto high = team.load(own.in(x, half + column), count);
    const auto cosine = team.load(angles, count);
    const auto sine = scaled(team.load(angles + half, count), direction);
    const auto rotate = [](float value, float partner, float c, float s) {
      return rotated(value, partner, c, s);
    };
    team.store(own.in(y, column), count, each(rotate, low, high, cosine, sine));
    team.store(own.in(y, half + column), count, each(rotate, high, low, cosine, scaled(sine, -1)));
  }
};

/// Where the backward pass is to divide `up` out of the product again, a gate is moved off 0. The
/// product then changes by less than 2^-40 of `up`.
template <int Width>
BERTH_HOST_DEVICE pack<float, Width> off_zero(const pack<float, Width>& gates, bool wanted) {
  const float least = wanted ? 0x1p-40F : 0;
  return each([least](float gate) { return pick(fabsf(gate) < least, least, gate); }, gates);
}

/// y = activation(gate) * up
struct swiglu_kernel {
  BERTH_SHARED static constexpr const char* name = "swiglu";
  static constexpr bool by_row = false;
  matrix_view gate, up, y;
  dropped_copies dropped;
  bool replaces_up;  ///< the backward pass will get y instead of `up`
  gate_curve curve;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, gate, up, y);
    dropped.list_operands(f);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 rest = size.columns - column;
    const auto product =
        each([f = curve](float x, float factor) { return x * f.share(x) * factor; },
             off_zero(team.load(gate.row(row) + column, rest), replaces_up),
             team.load(up.row(row) + column, rest));
    team.store(y.row(row) + column, rest, product);
    dropped.store(team, row, column, rest, product);
  }
};

/// Both gradients of y = activation(gate) * up, and y again.
struct swiglu_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "swiglu backward";
  static constexpr bool by_row = false;
  matrix_view gate, up, dy;
  matrix_view d_gate, d_up;
  matrix_view y;  ///< optional
  dropped_copies dropped;
  bool up_is_y;  ///< then there is no y to write
  gate_curve curve;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, gate, up, dy, d_gate, d_up, y);
    dropped.list_operands(f);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 rest = size.columns - column;
    const auto x = off_zero(team.load(gate.row(row) + column, rest), up_is_y);
    const auto factor = team.load(up.row(row) + column, rest);
    const auto upstream = team.load(dy.row(row) + column, rest);
    const gate_curve f = curve;
    const auto share = each([f](float value) { return f.share(value); }, x);
    const auto opened = each(multiply_values{}, x, share);
    // The slope by the gate is up * f'(x), which is y * f'(x) / f(x).
    const auto slope =
        up_is_y
            ? each([f](float value, float s) { return 1 / value + f.growth(value, s); }, x, share)
            : each([f](float value, float s) { return f.slope(value, s); }, x, share);
    team.store(
        d_gate.row(row) + column, rest,
        each([](float g, float u, float s) { return g * (u * s); }, upstream, factor, slope));
    team.store(d_up.row(row) + column, rest, each(multiply_values{}, opened, upstream));
    const auto product = each(multiply_values{}, opened, factor);
    if (y) team.store(y.row(row) + column, rest, product);
    dropped.store(team, row, column, rest, product);
  }
};

}  // namespace berth::detail
