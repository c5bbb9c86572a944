// The kernel of cumsum: an inclusive prefix sum.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// Replaces each lane by `carry` plus its inclusive prefix sum. Returns the last of them.
template <class V, int Width>
BERTH_HOST_DEVICE V scan_pack(pack<V, Width>& values, V carry) {
  const add_wrapping add{};
  V sum = 0;
  BERTH_UNROLL
  for (int lane = 0; lane < Width; ++lane) {
    sum = add(sum, values[lane]);
    values[lane] = add(carry, sum);
  }
  return add(carry, sum);
}

/// Prefix sums along the middle axis of a dense [outer, length, inner], in float or int64. The axis
/// is cut into `parts` of `span` elements, counted in the direction of the scan. A thread scans one
/// part; on a GPU, long contiguous parts go to cuda/sort_scan.cuh.
struct running_sum_kernel {
  BERTH_SHARED static constexpr const char* name = "running sum";
  static constexpr bool by_row = false;
  view in;
  view out;     ///< if absent, the kernel writes `totals` instead of reading them
  view totals;  ///< [outer, parts, inner]: the parts' sums if written, their prefix sums if read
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

  struct part {
    i64 first, step, count;  ///< of its elements
    bool carries;            ///< whether earlier parts' total is added
  };

  BERTH_HOST_DEVICE part part_at(i64 row, i64 column = 0) const {
    const i64 block = row / parts, skipped = (row - block * parts) * span;
    return {(block * length + (reversed ? length - 1 - skipped : skipped)) * inner + column,
            reversed ? -inner : inner, smaller(span, length - skipped), out && skipped > 0};
  }

 private:
  template <class V, class Team>
  BERTH_HOST_DEVICE void walk(const Team& team, i64 row, i64 column) const {
    const auto [first, step, count, carries] = part_at(row, column);
    if (inner == 1) {  // the packs lie along the axis
      V carry = carries ? team.template element<V>(totals + (row - 1)) : V{0};
      BERTH_NO_UNROLL
      for (i64 at = 0; at < count; at += Team::width) {
        auto values = team.template load<V>(in + (first + at * step), count - at, 0, step);
        carry = scan_pack(values, carry);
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
      sums = each(add_wrapping{}, sums, team.template load<V>(in + (first + at * step), lanes));
      if (out) team.store(out + (first + at * step), lanes, sums);
    }
    if (!out) team.store(totals + (row * inner + column), lanes, sums);
  }
};

}  // namespace berth::detail
