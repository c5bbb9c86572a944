// Arithmetic on shapes.
#pragma once

#include <berth/base/shape.hpp>

namespace berth::detail {

/// The position of `axis`, which may count from the end.
inline int axis_of(const char* operation, const shape& extents, int axis) {
  require(axis >= -extents.rank() && axis < extents.rank(), operation, ": the shape ", extents,
          " has no axis ", axis);
  return axis < 0 ? axis + extents.rank() : axis;
}

/// The extents of the axes [first, last).
inline shape axes(const shape& extents, int first, int last) {
  shape out;
  for (int axis = first; axis < last; ++axis) out.push_back(extents[axis]);
  return out;
}

/// All axes but the last.
inline shape leading(const shape& extents) { return axes(extents, 0, extents.rank() - 1); }

/// A shape as [the axes before `axis`, that axis, the axes after it].
inline shape around(const shape& extents, int axis) {
  return {axes(extents, 0, axis).elements(), extents[axis],
          axes(extents, axis + 1, extents.rank()).elements()};
}

inline shape appended(shape extents, const shape& more) {
  for (const i64 extent : more) extents.push_back(extent);
  return extents;
}

inline shape dense_strides(const shape& extents) {
  shape strides = extents;
  i64 step = 1;
  for (int axis = extents.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= std::max<i64>(extents[axis], 1);
  }
  return strides;
}

/// The shape that two operands broadcast to, by NumPy's rule.
inline shape broadcast(const char* operation, const shape& a, const shape& b) {
  shape out = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    require(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, operation, ": the shapes ", a,
            " and ", b, " do not broadcast");
    out[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return out;
}

}  // namespace berth::detail
