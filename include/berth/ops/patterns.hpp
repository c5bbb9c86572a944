// Triangles, reversal and tiling. Each returns a copy.
#pragma once

#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/index.hpp>
#include <berth/tensor/create.hpp>

namespace berth {

/// Zeroes what lies above a diagonal of the last two axes. 0 is the main one, and 1 is above it.
template <Element T, Device D>
tensor<T, D> tril(const tensor<T, D>& x, std::int64_t diagonal = 0) {
  detail::require(x.rank() >= 2, "tril: the shape ", x.shape(), " has fewer than two axes");
  const auto rows = unsqueeze(arange<std::int64_t, D>(x.shape()[-2]), 1);
  return where(arange<std::int64_t, D>(x.shape()[-1]) - rows <= diagonal, x, zeros<T, D>({}));
}

/// Zeroes what lies below it.
template <Element T, Device D>
tensor<T, D> triu(const tensor<T, D>& x, std::int64_t diagonal = 0) {
  detail::require(x.rank() >= 2, "triu: the shape ", x.shape(), " has fewer than two axes");
  const auto below = tril(ones<bool, D>({x.shape()[-2], x.shape()[-1]}), diagonal - 1);
  return where(below, zeros<T, D>({}), x);
}

/// Reverses `axes`, by default all.
template <Element T, Device D>
tensor<T, D> flip(const tensor<T, D>& x, const detail::some_axes& axes = {}) {
  const detail::axis_set chosen = axes.in("flip", x.shape());
  tensor<T, D> y = chosen.bits == 0 ? clone(x) : x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::int64_t length = x.shape()[axis];
    if (chosen.has(axis)) y = index_select(y, axis, (length - 1) - arange<std::int64_t, D>(length));
  }
  return y;
}

/// Tiles `x` so many `times` along each axis, as PyTorch's `repeat` does. Further leading numbers
/// add axes.
template <Element T, Device D>
tensor<T, D> repeat(const tensor<T, D>& x, const shape& times) {
  using namespace detail;
  require(times.rank() >= x.rank() &&
              std::none_of(times.begin(), times.end(), [](i64 n) { return n < 0; }),
          "repeat: ", times, " needs a number of at least 0 for each axis of the shape ",
          x.shape());
  shape extents = x.shape();
  while (extents.rank() < times.rank()) extents = appended({1}, extents);
  tensor<T, D> y = clone(reshape(x, extents));
  for (int axis = times.rank() - 1; axis >= 0; --axis) {
    if (times[axis] == 1) continue;
    const i64 outer = axes(extents, 0, axis).elements(),
              inner = axes(extents, axis, extents.rank()).elements();
    y = contiguous(expand(reshape(y, {outer, 1, inner}), {outer, times[axis], inner}));
    extents[axis] *= times[axis];
    y = reshape(y, extents);
  }
  return y;
}

}  // namespace berth
