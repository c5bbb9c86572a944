// Cumulative sums (inclusive scan).
#pragma once

#include <berth/ops/reduce.hpp>

namespace berth {

/// Each element plus all before it along `axis`, summed in float. Integers and bools give int64.
template <Element T, Device D>
tensor<detail::sum_type<T>, D> cumsum(const tensor<T, D>& x, detail::one_axis axis = -1) {
  using result = detail::sum_type<T>;
  return detail::access::make<result, D>(
      cumsum_variable(detail::access::of(x), axis.number(), dtype_of<result>));
}

namespace detail {

BERTH_LAZY variable cumsum_variable(const variable& x, int axis, dtype type);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/cumsum.inl>
#endif
