// Reductions, along one axis, a list of axes such as `{0, -1}`, or by default all. They run in
// float or int64, in a fixed order.
#pragma once

#include <berth/detail/math/elementwise.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include <optional>

namespace berth {

/// Passed after the axes, keeps them with an extent of 1. For all axes: `sum(x, {}, keep_axis)`.
inline constexpr bool keep_axis = true;

struct variance_options {
  /// The sum of squares is divided by N - correction. 1 is Bessel's correction.
  int correction = 1;
};

/// Integers and bools add up to int64.
template <Element T, Device D>
auto sum(const tensor<T, D>& x, const detail::some_axes& axes = {},
         detail::keep_flag keep = false) {
  using R = detail::sum_type<T>;
  return detail::access::make<R, D>(
      reduce_variable("sum", detail::access::of(x), detail::reducer::sum, dtype_of<R>, axes, keep));
}

/// Integers and bools average to float.
template <Element T, Device D>
auto mean(const tensor<T, D>& x, const detail::some_axes& axes = {},
          detail::keep_flag keep = false) {
  using R = detail::mean_type<T>;
  return detail::access::make<R, D>(reduce_variable("mean", detail::access::of(x),
                                                    detail::reducer::sum, dtype_of<R>, axes, keep,
                                                    /*average=*/true));
}

/// The largest element. Propagates NaN, and ties split the gradient.
template <Element T, Device D>
tensor<T, D> amax(const tensor<T, D>& x, const detail::some_axes& axes = {},
                  detail::keep_flag keep = false) {
  return detail::access::make<T, D>(reduce_variable(
      "amax", detail::access::of(x), detail::reducer::maximum, dtype_of<T>, axes, keep));
}

/// The smallest element, likewise.
template <Element T, Device D>
tensor<T, D> amin(const tensor<T, D>& x, const detail::some_axes& axes = {},
                  detail::keep_flag keep = false) {
  return detail::access::make<T, D>(reduce_variable(
      "amin", detail::access::of(x), detail::reducer::minimum, dtype_of<T>, axes, keep));
}

/// Whether any element is not 0. Of no elements, it is false.
template <Element T, Device D>
tensor<bool, D> any(const tensor<T, D>& x, const detail::some_axes& axes = {},
                    detail::keep_flag keep = false) {
  return sum(x != 0, axes, keep) != 0;
}

/// Whether no element is 0.
template <Element T, Device D>
tensor<bool, D> all(const tensor<T, D>& x, const detail::some_axes& axes = {},
                    detail::keep_flag keep = false) {
  return sum(x == 0, axes, keep) == 0;
}

/// log(sum(exp(x))), without overflow. Of no elements, or only -infinity, it is -infinity.
template <Floating T, Device D>
tensor<T, D> logsumexp(const tensor<T, D>& x, const detail::some_axes& axes = {},
                       detail::keep_flag keep = false) {
  return detail::access::make<T, D>(logsumexp_variable(detail::access::of(x), axes, keep));
}

/// As PyTorch's `var`: by default with Bessel's correction, so that of one element it is NaN.
template <Floating T, Device D>
tensor<T, D> variance(const tensor<T, D>& x, const detail::some_axes& axes,
                      std::same_as<bool> auto keep, const variance_options& options = {}) {
  return detail::access::make<T, D>(
      variance_variable(detail::access::of(x), axes, keep, options.correction));
}

/// The same without keeping the axes.
template <Floating T, Device D>
tensor<T, D> variance(const tensor<T, D>& x, const detail::some_axes& axes = {},
                      const variance_options& options = {}) {
  return variance(x, axes, /*keep=*/false, options);
}

/// The position of the first largest element along `axis`, by default the last. A NaN counts as
/// largest.
template <Element T, Device D>
tensor<std::int64_t, D> argmax(const tensor<T, D>& x, detail::one_axis axis = -1) {
  return detail::access::make<std::int64_t, D>(
      first_largest(detail::access::of(x).value, axis.number()));
}

/// x - log(sum(exp(x))) along `axis`, in float and without overflow.
template <Floating T, Device D>
tensor<T, D> log_softmax(const tensor<T, D>& x, detail::one_axis axis = -1) {
  const auto centred = x - cast<float>(amax(detach(x), axis.number(), keep_axis));
  return cast<T>(centred - log(sum(exp(centred), axis.number(), keep_axis)));
}

/// exp(x) / sum(exp(x)) along `axis`, likewise.
template <Floating T, Device D>
tensor<T, D> softmax(const tensor<T, D>& x, detail::one_axis axis = -1) {
  const auto weights = exp(x - cast<float>(amax(detach(x), axis.number(), keep_axis)));
  return cast<T>(weights / sum(weights, axis.number(), keep_axis));
}

template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void logsumexp(const X&, const Rest&...) = delete;
template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void variance(const X&, const Rest&...) = delete;
template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void softmax(const X&, const Rest&...) = delete;
template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void log_softmax(const X&, const Rest&...) = delete;

namespace detail {

BERTH_LAZY variable reduce_variable(const char* name, const variable& x, reducer which, dtype type,
                                    const some_axes& along, keep_flag keep, bool average = false);

BERTH_LAZY variable logsumexp_variable(const variable& x, const some_axes& along, keep_flag keep);

BERTH_LAZY variable variance_variable(const variable& x, const some_axes& along, keep_flag keep,
                                      int correction);

BERTH_LAZY array first_largest(const array& x, int axis);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/reduce.inl>
#endif
