// Sorting along any axis, by sorting rows.
#pragma once

#include <berth/ops/detail/positions.hpp>
#include <berth/ops/sort.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array sorted_positions(const char* name, const array& x, int axis,
                                         std::optional<i64> count, sort_order order) {
  const i64 wanted = count.value_or(x.extents[axis]);
  require(wanted >= 0 && wanted <= x.extents[axis], name, ": k is ", wanted,
          ", and must be from 0 to the ", x.extents[axis], " of axis ", axis, " of the shape ",
          x.extents);
  shape extents = x.extents;
  extents[axis] = wanted;
  array positions = allocate(x.place(), dtype::i64, extents);
  if (positions.elements() == 0) return positions;
  const array entries =
      sorted_entries(as_rows(transposed(x, axis, -1)), wanted, order == sort_order::descending);
  const array lines = transposed(positions, axis, -1);
  assign(lines, reshaped(sliced(entries, 2, 2, 1), lines.extents));
  return positions;
}

}  // namespace berth::detail
