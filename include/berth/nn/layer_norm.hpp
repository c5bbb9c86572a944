// Layer normalisation.
#pragma once

#include <berth/nn/detail/layer_data.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {

/// (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias over the last axis, computed in
/// float. The variance is the mean square, without Bessel's correction.
template <Floating T, Device D>
tensor<T, D> layer_normalize(const tensor<T, D>& x, const tensor<T, D>& weight,
                             const tensor<T, D>& bias, float epsilon = 1e-5F) {
  using detail::access;
  return access::make<T, D>(
      layer_norm_variable(access::of(x), access::of(weight), access::of(bias), epsilon));
}

template <class... A, class Fix = detail::advice<A...>>
void layer_normalize(const A&...) = delete;

/// `layer_normalize` as a layer.
template <class T, class D>
struct layer_norm {
  tensor<T, D> weight;
  tensor<T, D> bias;
  float epsilon = 1e-5F;

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(layer_norm, weight),
                                     BERTH_LISTED_MEMBER(layer_norm, bias),
                                     BERTH_LISTED_MEMBER(layer_norm, epsilon));
    }
  };

  tensor<T, D> operator()(const tensor<T, D>& x) const {
    return layer_normalize(x, weight, bias, epsilon);
  }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&) const = delete;
};

namespace detail {

BERTH_LAZY variable layer_norm_variable(const variable& input, const variable& weight,
                                        const variable& bias, float epsilon);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/layer_norm.inl>
#endif
