// Reductions, over all elements or along one axis. They run in float or int64, in a fixed order.
#pragma once

#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/stand_in.hpp>

#include <optional>

namespace berth {

/// Passed after an axis, keeps that axis with an extent of 1.
inline constexpr bool keep_axis = true;

namespace detail {

template <class T>
using sum_type = std::conditional_t<Floating<T>, T, i64>;

template <class T>
using mean_type = std::conditional_t<Floating<T>, T, float>;

inline variable reduce_variable(const char* name, const variable& x, reducer which, dtype type,
                                std::optional<int> axis, bool keep, bool average = false) {
  const shape& extents = x.value.extents;
  const int first = axis ? axis_of(name, extents, *axis) : 0;
  const int last = axis ? first + 1 : extents.rank();
  const i64 length = axes(extents, first, last).elements();
  require(which == reducer::sum || length > 0, name, ": the shape ", extents,
          " has nothing to choose from");
  const float divisor = average ? static_cast<float>(length) : 1;
  const array y = is_floating(type) ? reduce(x.value, which, first, last, type, divisor)
                                    : reduce<i64>(x.value, which, first, last, type);

  const bool chooses = which != reducer::sum;
  const variable kept = record(
      name, y, {x.origin},
      [=, input = saved(chooses ? x.value : array{}), result = saved(chooses ? y : array{})](
          const array& gradient, gradient_sink& inputs) {
        const array wide = as_type(gradient, dtype::f32);
        if (!chooses)
          return inputs.add(
              0, expanded(as_type(map(formula::divide, wide, divisor), type), inputs.extents(0)));
        // Ties share the gradient evenly.
        const array chosen = map(formula::equal, *input, *result);
        const array share =
            map(formula::divide, wide, reduce(chosen, reducer::sum, first, last, dtype::f32));
        inputs.add(0, map(formula::multiply, chosen, share));
      });
  return keep ? kept
              : reshape_variable(
                    kept, appended(axes(extents, 0, first), axes(extents, last, extents.rank())));
}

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

template <Element T, Device D>
tensor<T, D> amin(const tensor<T, D>& x, std::optional<int> axis = {}, bool keep = false) {
  return detail::reduced<T>("amin", x, detail::reducer::minimum, axis, keep);
}

namespace detail {

template <class T, class D>
[[gnu::noinline]] tensor<i64, D> first_largest(const tensor<T, D>& x, int axis) {
  const no_grad off;
  const i64 length = x.shape()[axis_of("argmax", x.shape(), axis)];
  shape along = x.shape();
  for (int other = 0; other < x.rank(); ++other) along[other] = 1;
  along[axis] = length;
  const auto largest = (x == amax(x, axis, keep_axis)) | (x != x);
  return amin(where(largest, reshape(arange<i64, D>(length), along), length), axis);
}

}  // namespace detail

/// The position of the first largest element along `axis`. A NaN counts as largest.
template <Element T, Device D>
tensor<std::int64_t, D> argmax(const tensor<T, D>& x, int axis = -1) {
  const detail::standing_in scope(detail::device_for<D>());
  return detail::retagged<D>(detail::first_largest(detail::retagged<detail::stand_in>(x), axis));
}

template <Floating T, Device D>
tensor<T, D> log_softmax(const tensor<T, D>& x, int axis = -1) {
  const auto centred = x - cast<float>(amax(detach(x), axis, keep_axis));
  return cast<T>(centred - log(sum(exp(centred), axis, keep_axis)));
}

template <Floating T, Device D>
tensor<T, D> softmax(const tensor<T, D>& x, int axis = -1) {
  const auto weights = exp(x - cast<float>(amax(detach(x), axis, keep_axis)));
  return cast<T>(weights / sum(weights, axis, keep_axis));
}

}  // namespace berth
