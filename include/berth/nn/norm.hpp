// Root-mean-square normalisation.
#pragma once

#include <berth/ops/transfer.hpp>

namespace berth {
namespace detail {

variable rms_norm_variable(const variable& input, const variable& weight, float epsilon);

}  // namespace detail

/// x / sqrt(mean(x^2) + epsilon) * weight over the last axis, computed in float.
template <Floating T, Device D>
tensor<T, D> rms_normalize(const tensor<T, D>& x, const tensor<T, D>& weight,
                           float epsilon = 1e-6F) {
  using detail::access;
  return access::make<T, D>(detail::rms_norm_variable(access::of(x), access::of(weight), epsilon));
}

template <class... A, class Fix = detail::advice<A...>>
void rms_normalize(const A&...) = delete;

/// `rms_normalize` as a layer.
template <class T, class D>
struct rms_norm {
  BOOST_HANA_DEFINE_STRUCT(rms_norm, (tensor<T, D>, weight), (float, epsilon));

  tensor<T, D> operator()(const tensor<T, D>& x) const { return rms_normalize(x, weight, epsilon); }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&) const = delete;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/impl/norm.hpp>
#endif
