// Reductions of arrays.
#pragma once

#include <berth/detail/backend/kernels/reduce.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>

#include <limits>

namespace berth::detail {

template <class V>
array reduce_as(array x, reducer which, i64 outer, i64 length, i64 inner, dtype type, V divisor) {
  using limits = std::numeric_limits<V>;
  const V highest = limits::has_infinity ? limits::infinity() : limits::max();
  const V lowest = limits::has_infinity ? -limits::infinity() : limits::min();
  const V identity = which == reducer::sum ? 0 : (which == reducer::minimum ? highest : lowest);
  // Short spans give a GPU enough threads, and keep rounding errors from accumulating.
  const i64 longest = inner == 1 ? 16384 : 128;
  while (true) {
    const i64 parts = larger<i64>(1, divide_up(length, longest));
    array out = allocate(x.place(), parts == 1 ? type : dtype_of<V>, {outer, parts, inner});
    const reduction_plan<V> plan{x.read(), out.write(),
                                 outer,    length,
                                 inner,    smaller(length, longest),
                                 parts,    which,
                                 identity, parts == 1 ? divisor : 1};
    if (inner == 1)
      launch(x.place(), reduce_rows_kernel<V>{.plan = plan});
    else
      launch(x.place(), reduce_columns_kernel<V>{.plan = plan});
    if (parts == 1) return out;
    x = std::move(out);
    length = parts;
  }
}

/// Reduces the axes from `first` up to `last`, which keep an extent of 1. `V` is float or i64.
template <class V = float>
array reduce(const array& x, reducer which, int first, int last, dtype type, V divisor = 1) {
  shape extents = x.extents;
  for (int axis = first; axis < last; ++axis) extents[axis] = 1;
  return reshaped(reduce_as<V>(as_dense(x), which, axes(x.extents, 0, first).elements(),
                               axes(x.extents, first, last).elements(),
                               axes(x.extents, last, x.rank()).elements(), type, divisor),
                  extents);
}

/// Sums a floating-point array over the axes along which `extents` was broadcast.
inline array sum_to(array x, const shape& extents) {
  const int added = x.rank() - extents.rank();
  const auto repeated = [&](int axis) { return axis < added || extents[axis - added] == 1; };
  for (int first = 0; first < x.rank(); ++first) {
    if (!repeated(first) || x.extents[first] == 1) continue;
    int last = first + 1;
    while (last < x.rank() && repeated(last)) ++last;
    x = reduce(x, reducer::sum, first, last, dtype::f32);
  }
  return reshaped(x, extents);
}

}  // namespace berth::detail
