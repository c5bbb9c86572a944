// Stable sort and top-k along an axis. A NaN counts as largest.
#pragma once

#include <berth/ops/index.hpp>

#include <boost/hana/define_struct.hpp>

namespace berth {

enum class sort_order : std::uint8_t { ascending, descending };

/// Sorted `values`, which have a gradient, and the `indices` along the axis that they came from.
template <class T, class D>
struct ranking {
  BOOST_HANA_DEFINE_STRUCT(ranking, (tensor<T, D>, values), (tensor<std::int64_t, D>, indices));
};

/// Sorts `x` along `axis`.
template <Element T, Device D>
ranking<T, D> sort(const tensor<T, D>& x, detail::one_axis axis = -1,
                   sort_order order = sort_order::ascending) {
  return ranked("sort", x, axis, std::nullopt, order);
}

/// The first `k` elements in that order: by default the largest, descending.
template <Element T, Device D>
ranking<T, D> topk(const tensor<T, D>& x, std::int64_t k, detail::one_axis axis = -1,
                   sort_order order = sort_order::descending) {
  return ranked("topk", x, axis, k, order);
}

namespace detail {

/// The positions along `axis` of the first `count` elements in that order, or of all.
BERTH_LAZY array sorted_positions(const char* name, const array& x, int axis,
                                  std::optional<i64> count, sort_order order);

template <class T, class D>
ranking<T, D> ranked(const char* name, const tensor<T, D>& x, one_axis along,
                     std::optional<i64> count, sort_order order) {
  const int axis = axis_of(name, x.shape(), along.number());
  const array positions = sorted_positions(name, access::of(x).value, axis, count, order);
  return {access::make<T, D>(taken(name, access::of(x), axis, positions)),
          access::make<i64, D>(positions)};
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/sort.inl>
#endif
