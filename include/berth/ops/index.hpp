// Gather, scatter and one-hot. Indices are checked on the device: one that is negative or too
// large throws at the next synchronization.
#pragma once

#include <berth/ops/layout.hpp>

namespace berth {

/// For axis 1, y[i][j][k] = x[i][index[i][j][k]][k]. The result has the shape of `index`, which has
/// the rank of `x` and is no larger along any other axis.
template <Element T, Index I, Device D>
tensor<T, D> gather(const tensor<T, D>& x, detail::one_axis axis, const tensor<I, D>& index) {
  using detail::access;
  return access::make<T, D>(gather_variable(access::of(x), axis.number(), access::of(index).value));
}

/// For axis 1, y[i][j][k] = x[i][index[j]][k]. `index` has one axis.
template <Element T, Index I, Device D>
tensor<T, D> index_select(const tensor<T, D>& x, detail::one_axis axis, const tensor<I, D>& index) {
  using detail::access;
  return access::make<T, D>(
      index_select_variable(access::of(x), axis.number(), access::of(index).value));
}

/// The same for an `index` of any shape, whose axes take the place of `axis`.
template <Element T, Index I, Device D>
tensor<T, D> select(const tensor<T, D>& x, detail::one_axis axis, const tensor<I, D>& index) {
  using namespace detail;
  const int at = axis_of("select", x.shape(), axis.number());
  return reshape(
      index_select(x, at, reshape(index, {index.size()})),
      appended(appended(axes(x.shape(), 0, at), index.shape()), axes(x.shape(), at + 1, x.rank())));
}

/// A copy of `x` in which, for axis 1, y[i][index[i][j][k]][k] = source[i][j][k]. `index` is as for
/// `gather`, and `source` broadcasts to it. Where it repeats, the last element wins.
template <Element T, Index I, Device D>
tensor<T, D> scatter(const tensor<T, D>& x, detail::one_axis axis, const tensor<I, D>& index,
                     const tensor<T, D>& source) {
  using detail::access;
  return access::make<T, D>(
      scatter_variable(access::of(x), axis.number(), access::of(index).value, access::of(source)));
}

/// A copy of `x` in which, for axis 1, y[i][index[j]][k] += source[i][j][k]. `index` has one axis.
/// Where it repeats, the terms are added in their order and the sum is rounded once.
template <Element T, Index I, Device D>
tensor<T, D> index_add(const tensor<T, D>& x, detail::one_axis axis, const tensor<I, D>& index,
                       const tensor<T, D>& source) {
  using detail::access;
  return access::make<T, D>(index_add_variable(access::of(x), axis.number(),
                                               access::of(index).value, access::of(source)));
}

/// [...] to [..., classes]: 1 at each index, and 0 elsewhere.
template <Element T = std::int64_t, Index I, Device D>
tensor<T, D> one_hot(const tensor<I, D>& index, std::int64_t classes) {
  using detail::access;
  return access::make<T, D>(one_hot_array(access::of(index).value, classes, dtype_of<T>));
}

template <Tensor X, Tensor I, class Fix = detail::advice<X, I>>
void gather(const X&, detail::one_axis, const I&) = delete;

template <Tensor X, Tensor I, class Fix = detail::advice<X, I>>
void index_select(const X&, detail::one_axis, const I&) = delete;

template <Tensor X, Tensor I, Tensor S, class Fix = detail::advice<X, I, S>>
void index_add(const X&, detail::one_axis, const I&, const S&) = delete;

template <Tensor X, Tensor I, class Fix = detail::advice<X, I>>
void select(const X&, detail::one_axis, const I&) = delete;

template <Tensor X, Tensor I, Tensor S, class Fix = detail::advice<X, I, S>>
void scatter(const X&, detail::one_axis, const I&, const S&) = delete;

template <class T = void, Tensor I,
          class Fix = detail::advice_unless<Index<detail::element_of<I>>, I>>
void one_hot(const I&, std::int64_t) = delete;

namespace detail {

BERTH_LAZY variable gather_variable(const variable& x, int axis, const array& index);

BERTH_LAZY variable index_select_variable(const variable& x, int axis, const array& index);

BERTH_LAZY variable index_add_variable(const variable& x, int axis, const array& index,
                                       const variable& source);

BERTH_LAZY variable scatter_variable(const variable& x, int axis, const array& index,
                                     const variable& source);

BERTH_LAZY array one_hot_array(const array& index, i64 classes, dtype type);

/// Gathers from `x` without checking `index`, which is dense: one list for all slices, or one index
/// per output element.
BERTH_LAZY variable taken(const char* name, const variable& x, int axis, const array& index);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/index.inl>
#endif
