// The kernel of running sums.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// Running sums along the middle axis of a dense [outer, length, inner], in float or int64. The
/// axis is cut into `parts` of `span` elements, counted in the direction of the sums, and a thread
/// walks one of them.
struct running_sum_kernel {
  BERTH_SHARED static constexpr const char* name = "running sum";
  static constexpr bool by_row = false;
  view in;
  view out;     ///< if absent, the kernel writes `totals` instead of reading them
  view totals;  ///< [outer, parts, inner]: written, each part's sum; read, their running sums
  i64 outer, length, inner, span, parts;
  bool reversed;

  BERTH_HOST_DEVICE grid extent() const { return {outer * parts, inner, span}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    if (is_floating(in.type))
      walk<float>(team, row, column);
    else
      walk<i64>(team, row, column);
  }

 private:
  template <class V, class Team>
  BERTH_HOST_DEVICE void walk(const Team& team, i64 row, i64 column) const {
    const add_wrapping add{};
    const i64 block = row / parts;
    const i64 skipped = (row - block * parts) * span;
    const i64 count = smaller(span, length - skipped);
    const i64 first =
        (block * length + (reversed ? length - 1 - skipped : skipped)) * inner + column;
    const i64 step = reversed ? -inner : inner;
    const bool carries = out && skipped > 0;

    if (inner == 1) {  // the packs lie along the axis
      V carry = carries ? team.template element<V>(totals + (row - 1)) : V{0};
      BERTH_NO_UNROLL
      for (i64 at = 0; at < count; at += Team::width) {
        auto values = team.template load<V>(in + (first + at * step), count - at, 0, step);
        V sum = 0;
        BERTH_UNROLL
        for (int lane = 0; lane < Team::width; ++lane) {
          sum = add(sum, values[lane]);
          values[lane] = add(carry, sum);
        }
        carry = add(carry, sum);
        if (out) team.store(out + (first + at * step), count - at, values, step);
      }
      if (!out) totals.as<V>()[row] = carry;
      return;
    }

    const i64 lanes = inner - column;
    pack<V, Team::width> sums{};
    if (carries) sums = team.template load<V>(totals + ((row - 1) * inner + column), lanes);
    BERTH_NO_UNROLL
    for (i64 at = 0; at < count; ++at) {
      sums = each(add, sums, team.template load<V>(in + (first + at * step), lanes));
      if (out) team.store(out + (first + at * step), lanes, sums);
    }
    if (!out) team.store(totals + (row * inner + column), lanes, sums);
  }
};

}  // namespace berth::detail
