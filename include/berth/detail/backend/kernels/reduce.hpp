// Kernels that reduce one axis of a dense array, in a fixed order.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/elementwise.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// [outer, length, inner] becomes [outer, parts, inner]: each part covers `span` of the length.
template <class V>
struct reduction_plan {
  view in, out;
  i64 outer, length, inner, span, parts;
  reducer which;
  V identity;
  V divisor;

  /// Calls `f` with the function that combines two values.
  template <class F>
  BERTH_HOST_DEVICE void with_combiner(F f) const {
    if (which == reducer::sum) return f(add_wrapping{});
    f([least = which == reducer::minimum](V a, V b) {
      return pick(least, minimum_of(a, b), maximum_of(a, b));
    });
  }
};

/// For inner == 1.
template <class V>
struct reduce_rows_kernel {
  BERTH_SHARED static constexpr const char* name =
      std::is_same_v<V, float> ? "reduce rows" : "reduce integer rows";
  static constexpr bool by_row = true;
  reduction_plan<V> plan;

  BERTH_HOST_DEVICE grid extent() const { return {plan.outer * plan.parts, plan.span}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 first = row % plan.parts * plan.span;
    const i64 count = smaller(plan.span, plan.length - first);
    const view in = plan.in + (row / plan.parts * plan.length + first);
    plan.with_combiner([&](auto combine) {
      auto partial = generate<Team::width>([&](int) { return plan.identity; });
      for (i64 at = team.first(); at < count; at += team.step()) {
        partial = each(combine, partial, team.template load<V>(in + at, count - at, plan.identity));
      }
      const V result = team.reduce(fold(partial, combine), combine);
      if (team.leader()) plan.out.set(row, result / plan.divisor);
    });
  }
};

template <class V>
struct reduce_columns_kernel {
  BERTH_SHARED static constexpr const char* name =
      std::is_same_v<V, float> ? "reduce columns" : "reduce integer columns";
  static constexpr bool by_row = false;
  reduction_plan<V> plan;

  BERTH_HOST_DEVICE grid extent() const { return {plan.outer * plan.parts, plan.inner, plan.span}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 first = row % plan.parts * plan.span;
    const i64 last = smaller(first + plan.span, plan.length);
    const i64 count = plan.inner - column;
    const view in = plan.in + (row / plan.parts * plan.length * plan.inner + column);
    auto partial = generate<Team::width>([&](int) { return plan.identity; });
    plan.with_combiner([&](auto combine) {
      for (i64 at = first; at < last; ++at) {
        partial = each(combine, partial, team.template load<V>(in + at * plan.inner, count));
      }
    });
    team.store(plan.out + (row * plan.inner + column), count,
               each([&](V value) { return value / plan.divisor; }, partial));
  }
};

/// For logsumexp: for each row of the dense `x`, a shift and sum(exp(x - shift)).
struct exp_sums_kernel {
  BERTH_SHARED static constexpr const char* name = "sums of exponentials";
  static constexpr bool by_row = true;
  view x;
  float* shifts;
  float* sums;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 n = size.columns;
    const auto fetch = [&](i64 at) { return team.load(x + (row * n + at), n - at, -infinity); };
    // The maximum may skip a NaN, since the sum propagates it.
    float top = -infinity;
    for (i64 at = team.first(); at < n; at += team.step())
      top = larger(top, fold(fetch(at), larger_value{}));
    top = team.reduce(top, larger_value{});
    const float shift = is_finite(top) ? top : 0;
    float sum = 0;
    for (i64 at = team.first(); at < n; at += team.step())
      sum += total(each([shift](float value) { return exponential(value - shift); }, fetch(at)));
    sum = team.reduce(sum, add_values{});
    if (!team.leader()) return;
    shifts[row] = shift;
    sums[row] = sum;
  }
};

}  // namespace berth::detail
