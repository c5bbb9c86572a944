// Kernels that write each element on its own: formulas over strided operands, and generators.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/elementwise.hpp>
#include <berth/detail/math/random.hpp>
#include <berth/detail/math/scalar.hpp>
#include <berth/detail/math/special.hpp>

namespace berth::detail {

/// out = formula(a, b, c), computed in `V`: float or i64.
template <class V>
struct map_kernel {
  BERTH_SHARED static constexpr const char* name = std::is_same_v<V, float> ? "map" : "integer map";
  static constexpr bool by_row = false;
  static constexpr int outer_axes = 5;

  struct strided {
    view data{};  ///< empty for a constant
    V constant = 0;
    i64 column_stride = 0;
    i64 strides[outer_axes] = {};  ///< innermost first
  };

  formula which = formula::copy;
  strided operands[4];  ///< out, a, b, c
  i64 extents[outer_axes] = {};
  int axes = 0;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
    requires std::is_same_v<V, float>
  BERTH_HOST_DEVICE void list_operands(F f) {
    BERTH_UNROLL
    for (strided& each : operands) {
      i64 distances = each.column_stride == 1 ? 0 : 1;
      BERTH_UNROLL
      for (const i64 stride : each.strides) distances |= stride;
      f(each.data, distances);
    }
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    auto at = generate<4>([&](int i) { return column * operands[i].column_stride; });
    BERTH_UNROLL
    for (int axis = 0; axis < outer_axes; ++axis) {
      if (axis == axes) break;
      const i64 rest = axis + 1 == axes ? 0 : row / extents[axis];
      const i64 index = row - rest * extents[axis];
      at = generate<4>([&](int i) { return at[i] + index * operands[i].strides[axis]; });
      row = rest;
    }
    const i64 count = size.columns - column;
    const auto fetch = [&](const strided& from, i64 offset) {
      if (from.data && from.column_stride != 0) {
        return team.template load<V>(from.data + offset, count, 0, from.column_stride);
      }
      const V value = from.data ? team.template element<V>(from.data + offset) : from.constant;
      return generate<Team::width>([value](int) { return value; });
    };
    team.store(operands[0].data + at[0], count,
               evaluate(which, fetch(operands[1], at[1]), fetch(operands[2], at[2]),
                        fetch(operands[3], at[3])),
               operands[0].column_stride);
  }
};

/// out[i] = i
struct iota_kernel {
  BERTH_SHARED static constexpr const char* name = "iota";
  static constexpr bool by_row = false;
  view out;
  i64 count;

  BERTH_HOST_DEVICE grid extent() const { return {1, count}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    team.store(out + at, count - at, generate<Team::width>([at](int lane) { return at + lane; }));
  }
};

/// out[i] = base + scale * a standard normal or uniform number
struct random_kernel {
  BERTH_SHARED static constexpr const char* name = "random";
  static constexpr bool by_row = false;
  view out;
  i64 count;
  u64 seed;
  bool normal;
  float base, scale;
  i64 first = 0;  ///< where `out` starts in the seed's sequence

  BERTH_HOST_DEVICE grid extent() const { return {1, count, 16}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    team.store(out + at, count - at, generate<Team::width>([&](int lane) {
                 const u64 bits = random_bits(seed, static_cast<u64>(first + at + lane));
                 return base + scale * (normal ? normal_from(bits) : uniform_from(bits));
               }));
  }
};

/// out = f(x), or with a `gradient`, that times f'(x). The arrays are dense.
struct special_kernel {
  BERTH_SHARED static constexpr const char* name = "special function";
  static constexpr bool by_row = false;
  special which;
  view x, out, gradient;
  i64 count;

  BERTH_HOST_DEVICE grid extent() const { return {1, count, 2}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    const auto values = team.load(x + at, count - at);
    team.store(out + at, count - at,
               gradient ? each(multiply_values{}, special_slope(which, values),
                               team.load(gradient + at, count - at))
                        : special_value(which, values));
  }
};

/// out = sign * factor * (sin or cos of x), on dense arrays. It is apart from `map_kernel`, where
/// the code for large angles would slow every element-wise operation.
struct sine_kernel {
  BERTH_SHARED static constexpr const char* name = "sine";
  static constexpr bool by_row = false;
  view x, out;
  view factor;  ///< optional
  i64 count;
  bool cosine;
  float sign;

  BERTH_HOST_DEVICE grid extent() const { return {1, count, 2}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    const auto angles = team.load(x + at, count - at);
    const u32 quarters = cosine ? 1 : 0;
    auto values = each([quarters](float angle) { return moderate_sine(angle, quarters); }, angles);
    const auto large = [](float angle) { return fabsf(angle) > largest_moderate_angle ? 1 : 0; };
    if (total(each(large, angles)) > 0) {
      values =
          each([&](float angle, float value) { return large(angle) ? far(angle, cosine) : value; },
               angles, values);
    }
    if (factor) values = each(multiply_values{}, values, team.load(factor + at, count - at));
    team.store(out + at, count - at, scaled(values, sign));
  }

 private:
  [[gnu::noinline]] BERTH_HOST_DEVICE static float far(float angle, bool cosine) {
    return cosine ? cosf(angle) : sinf(angle);
  }
};

}  // namespace berth::detail
