// Reshaping, slicing and joining. The result is a view wherever strides can express it.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/ops/detail/axes.hpp>
#include <berth/tensor/tensor.hpp>

#include <initializer_list>
#include <vector>

namespace berth {

/// One extent may be -1, and is then inferred.
template <Element T, Device D>
tensor<T, D> reshape(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(reshape_variable(detail::access::of(x), extents));
}

/// Every `step`-th entry of `axis` in [first, last). Negative ends count from the end of the axis.
template <Element T, Device D>
tensor<T, D> slice(const tensor<T, D>& x, int axis, std::int64_t first, std::int64_t last,
                   std::int64_t step = 1) {
  return detail::access::make<T, D>(slice_variable(detail::access::of(x), axis, first, last, step));
}

/// The entry at `index` of `axis`, without that axis. A negative one counts from the end.
template <Element T, Device D, detail::AxisNumber I>
tensor<T, D> select(const tensor<T, D>& x, detail::one_axis axis, I index) {
  return detail::access::make<T, D>(
      select_variable(detail::access::of(x), axis.number(), static_cast<std::int64_t>(index)));
}

/// Consecutive slices of `axis` with these `sizes`, which add up to its extent.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, detail::one_axis axis,
                                const std::vector<std::int64_t>& sizes) {
  std::vector<tensor<T, D>> parts;
  parts.reserve(sizes.size());
  for (detail::variable& part : split_variable(detail::access::of(x), axis.number(), sizes))
    parts.push_back(detail::access::make<T, D>(std::move(part)));
  return parts;
}

/// The same for a list in braces, so that `{4}` is one size and not a number of parts.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, detail::one_axis axis,
                                std::initializer_list<std::int64_t> sizes) {
  return split(x, axis, std::vector(sizes));
}

namespace detail {
BERTH_LAZY std::vector<i64> equal_parts(const shape& extents, int axis, i64 parts);
}

/// `parts` slices of one size. Throws unless that divides the axis.
template <Element T, Device D>
std::vector<tensor<T, D>> split(const tensor<T, D>& x, detail::one_axis axis, std::int64_t parts) {
  return split(x, axis, detail::equal_parts(x.shape(), axis.number(), parts));
}

/// Swaps two axes, by default the last two.
template <Element T, Device D>
tensor<T, D> transpose(const tensor<T, D>& x, int first = -2, int second = -1) {
  return detail::access::make<T, D>(transpose_variable(detail::access::of(x), first, second));
}

/// Axis i of the result is axis `order[i]` of `x`.
template <Element T, Device D>
tensor<T, D> permute(const tensor<T, D>& x, const std::vector<int>& order) {
  return detail::access::make<T, D>(permute_variable(detail::access::of(x), order));
}

/// Drops `axes`, and throws unless their extent is 1. By default drops all that have that extent.
template <Element T, Device D>
tensor<T, D> squeeze(const tensor<T, D>& x, const detail::some_axes& axes = {}) {
  return detail::access::make<T, D>(squeeze_variable(detail::access::of(x), axes));
}

/// Adds an axis of extent 1, which is `axis` of the result.
template <Element T, Device D>
tensor<T, D> unsqueeze(const tensor<T, D>& x, detail::one_axis axis) {
  return detail::access::make<T, D>(
      unsqueeze_variable("unsqueeze", detail::access::of(x), axis.number()));
}

/// Broadcasts `x` to `extents`, without a copy.
template <Element T, Device D>
tensor<T, D> expand(const tensor<T, D>& x, const shape& extents) {
  return detail::access::make<T, D>(expand_variable(detail::access::of(x), extents));
}

/// A contiguous copy that shares nothing with `x`.
template <Element T, Device D>
tensor<T, D> clone(const tensor<T, D>& x) {
  return detail::access::make<T, D>(copy_variable(detail::access::of(x)));
}

/// `x` itself if it is in row-major order without gaps, otherwise a copy that is.
template <Element T, Device D>
tensor<T, D> contiguous(const tensor<T, D>& x) {
  return x.is_contiguous() ? x : clone(x);
}

/// Joins tensors whose shapes differ only along `axis`.
template <Element T, Device D>
tensor<T, D> concatenate(const std::vector<tensor<T, D>>& parts, int axis = 0) {
  return detail::access::make<T, D>(concatenate_variables(detail::variables_of(parts), axis));
}

/// The same for a list in braces.
template <Element T, Device D>
tensor<T, D> concatenate(std::initializer_list<tensor<T, D>> parts, int axis = 0) {
  return concatenate(std::vector(parts), axis);
}

/// The same for two parts.
template <Element T, Device D>
tensor<T, D> concatenate(const tensor<T, D>& a, const tensor<T, D>& b, int axis = 0) {
  return concatenate(std::vector{a, b}, axis);
}

template <class... A, class Fix = detail::advice<A...>>
void concatenate(const A&...) = delete;

/// Joins tensors of one shape along a new axis, which is `axis` of the result.
template <Element T, Device D>
tensor<T, D> stack(const std::vector<tensor<T, D>>& parts, detail::one_axis axis = 0) {
  return detail::access::make<T, D>(stack_variables(detail::variables_of(parts), axis.number()));
}

/// The same for a list in braces.
template <Element T, Device D>
tensor<T, D> stack(std::initializer_list<tensor<T, D>> parts, detail::one_axis axis = 0) {
  return stack(std::vector(parts), axis);
}

/// The same for two parts.
template <Element T, Device D>
tensor<T, D> stack(const tensor<T, D>& a, const tensor<T, D>& b, detail::one_axis axis = 0) {
  return stack(std::vector{a, b}, axis);
}

template <Tensor A, Tensor B, class Fix = detail::advice<A, B>>
void stack(const A&, const B&, detail::one_axis = 0) = delete;

/// A copy of `x` with `before` entries of `value` at the start of `axis`, and `after` at its end.
template <Element T, Device D>
tensor<T, D> pad(const tensor<T, D>& x, detail::one_axis axis, std::int64_t before,
                 std::int64_t after, detail::literal<T> value = {}) {
  return detail::access::make<T, D>(
      pad_variable(detail::access::of(x), axis.number(), before, after, value));
}

namespace detail {

BERTH_LAZY variable reshape_variable(const variable& x, shape extents);

BERTH_LAZY variable slice_variable(const variable& x, int axis, i64 first, i64 last, i64 step = 1);

BERTH_LAZY variable select_variable(const variable& x, int axis, i64 index);

BERTH_LAZY variable transpose_variable(const variable& x, int first, int second);

BERTH_LAZY variable expand_variable(const variable& x, const shape& extents);

BERTH_LAZY variable concatenate_variables(const std::vector<variable>& parts, int axis);

BERTH_LAZY variable copy_variable(const variable& x);

BERTH_LAZY std::vector<variable> split_variable(const variable& x, int axis,
                                                const std::vector<i64>& sizes);

BERTH_LAZY variable permute_variable(const variable& x, const std::vector<int>& order);

BERTH_LAZY variable squeeze_variable(const variable& x, const some_axes& which);

BERTH_LAZY variable unsqueeze_variable(const char* name, const variable& x, int axis);

BERTH_LAZY variable stack_variables(std::vector<variable> parts, int axis);

BERTH_LAZY variable pad_variable(const variable& x, int axis, i64 before, i64 after,
                                 const operand& value);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/layout.inl>
#endif
