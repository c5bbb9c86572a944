// Other arrangements of a tensor's elements. Where strides can express one, it shares them.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <initializer_list>
#include <vector>

namespace berth {
namespace detail {

variable reshape_variable(const variable& x, shape extents);

variable slice_variable(const variable& x, int axis, i64 first, i64 last);

variable transpose_variable(const variable& x, int first, int second);

variable expand_variable(const variable& x, const shape& extents);

variable concatenate_variables(const std::vector<variable>& parts, int axis);

variable copy_variable(const variable& x);

std::vector<variable> split_variable(const variable& x, int axis, const std::vector<i64>& sizes);

/// The sizes of `parts` equal parts of `axis`.
std::vector<i64> equal_parts(const shape& extents, int axis, i64 parts);

}  // namespace detail

/// One extent may be -1, and is then worked out.
template <Element T, Device D>
tensor<T, D> reshape(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(detail::reshape_variable(detail::access::of(x), extents));
}

/// The entries of `axis` from `first` up to, but without, `last`. Negative values count from the
/// end.
template <Element T, Device D>
tensor<T, D> slice(const tensor<T, D>& x, int axis, std::int64_t first, std::int64_t last) {
  return detail::access::make<T, D>(
      detail::slice_variable(detail::access::of(x), axis, first, last));
}

/// Consecutive slices of `axis` with these `sizes`, which add up to its extent.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, int axis,
                                const std::vector<std::int64_t>& sizes) {
  std::vector<tensor<T, D>> parts;
  parts.reserve(sizes.size());
  for (detail::variable& part : detail::split_variable(detail::access::of(x), axis, sizes))
    parts.push_back(detail::access::make<T, D>(std::move(part)));
  return parts;
}

/// The same for a list in braces, so that `{4}` is one size and not a number of parts.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, int axis,
                                std::initializer_list<std::int64_t> sizes) {
  return split(x, axis, std::vector(sizes));
}

/// `parts` slices of one size. Throws unless that divides the axis.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, int axis, std::int64_t parts) {
  return split(x, axis, detail::equal_parts(x.shape(), axis, parts));
}

/// Swaps two axes, by default the last two.
template <Element T, Device D>
tensor<T, D> transpose(const tensor<T, D>& x, int first = -2, int second = -1) {
  return detail::access::make<T, D>(
      detail::transpose_variable(detail::access::of(x), first, second));
}

/// Broadcasts `x` to `extents`, without a copy.
template <Element T, Device D>
tensor<T, D> expand(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(detail::expand_variable(detail::access::of(x), extents));
}

/// A contiguous copy that shares nothing with `x`.
template <Element T, Device D>
tensor<T, D> clone(const tensor<T, D>& x) {
  return detail::access::make<T, D>(detail::copy_variable(detail::access::of(x)));
}

/// `x` itself if it is in row-major order without gaps, otherwise a copy that is.
template <Element T, Device D>
tensor<T, D> contiguous(const tensor<T, D>& x) {
  return x.is_contiguous() ? x : clone(x);
}

/// Joins tensors whose shapes differ only along `axis`.
template <Element T, Device D>
tensor<T, D> concatenate(const std::vector<tensor<T, D>>& parts, int axis = 0) {
  std::vector<detail::variable> erased;
  erased.reserve(parts.size());
  for (const auto& part : parts) erased.push_back(detail::access::of(part));
  return detail::access::make<T, D>(detail::concatenate_variables(erased, axis));
}

/// The same for two parts.
template <Element T, Device D>
tensor<T, D> concatenate(const tensor<T, D>& a, const tensor<T, D>& b, int axis = 0) {
  return concatenate(std::vector{a, b}, axis);
}

template <class... A, class Fix = detail::advice<A...>>
void concatenate(const A&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/impl/layout.hpp>
#endif
