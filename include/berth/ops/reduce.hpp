// Reductions, over all elements or along one axis. They run in float or int64, in a fixed order.
#pragma once

#include <berth/backend/reducer.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include <optional>

namespace berth {

/// Passed after an axis, keeps that axis with an extent of 1.
inline constexpr bool keep_axis = true;

namespace detail {

template <class T>
using sum_type = std::conditional_t<Floating<T>, T, i64>;

template <class T>
using mean_type = std::conditional_t<Floating<T>, T, float>;

variable reduce_variable(const char* name, const variable& x, reducer which, dtype type,
                         std::optional<int> axis, bool keep, bool average = false);

array first_largest(const array& x, int axis);

template <class Result, class T, class D>
tensor<Result, D> reduced(const char* name, const tensor<T, D>& x, reducer which,
                          std::optional<int> axis, bool keep, bool average = false) {
  return access::make<Result, D>(
      reduce_variable(name, access::of(x), which, dtype_of<Result>, axis, keep, average));
}

}  // namespace detail

/// Integers and bools add up to int64.
template <Element T, Device D>
auto sum(const tensor<T, D>& x, std::optional<int> axis = {}, bool keep = false) {
  return detail::reduced<detail::sum_type<T>>("sum", x, detail::reducer::sum, axis, keep);
}

/// Integers and bools average to float.
template <Element T, Device D>
auto mean(const tensor<T, D>& x, std::optional<int> axis = {}, bool keep = false) {
  return detail::reduced<detail::mean_type<T>>("mean", x, detail::reducer::sum, axis, keep, true);
}

/// The largest element. A NaN wins, and ties share the gradient.
template <Element T, Device D>
tensor<T, D> amax(const tensor<T, D>& x, std::optional<int> axis = {}, bool keep = false) {
  return detail::reduced<T>("amax", x, detail::reducer::maximum, axis, keep);
}

/// The smallest element, likewise.
template <Element T, Device D>
tensor<T, D> amin(const tensor<T, D>& x, std::optional<int> axis = {}, bool keep = false) {
  return detail::reduced<T>("amin", x, detail::reducer::minimum, axis, keep);
}

/// The position of the first largest element along `axis`. A NaN counts as largest.
template <Element T, Device D>
tensor<std::int64_t, D> argmax(const tensor<T, D>& x, int axis = -1) {
  return detail::access::make<std::int64_t, D>(
      detail::first_largest(detail::access::of(x).value, axis));
}

/// x - log(sum(exp(x))) along `axis`, in float and without overflow.
template <Floating T, Device D>
tensor<T, D> log_softmax(const tensor<T, D>& x, int axis = -1) {
  const auto centred = x - cast<float>(amax(detach(x), axis, keep_axis));
  return cast<T>(centred - log(sum(exp(centred), axis, keep_axis)));
}

/// exp(x) / sum(exp(x)) along `axis`, likewise.
template <Floating T, Device D>
tensor<T, D> softmax(const tensor<T, D>& x, int axis = -1) {
  const auto weights = exp(x - cast<float>(amax(detach(x), axis, keep_axis)));
  return cast<T>(weights / sum(weights, axis, keep_axis));
}

template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void softmax(const X&, const Rest&...) = delete;
template <class X, class... Rest, class Fix = detail::floating_advice<X>>
void log_softmax(const X&, const Rest&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/impl/reduce.hpp>
#endif
