// The kernel of logsumexp over rows, which needs no array of the exponentials.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// For each row of the dense `x`, a shift and sum(exp(x - shift)).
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
