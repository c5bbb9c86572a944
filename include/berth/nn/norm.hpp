// Root-mean-square normalisation.
#pragma once

#include <berth/nn/detail/layer_data.hpp>
#include <berth/ops/transfer.hpp>

namespace berth {

/// x / sqrt(mean(x^2) + epsilon) * (offset + weight) over the last axis, computed in float. Gemma's
/// offset is 1.
template <Floating T, Device D>
tensor<T, D> rms_normalize(const tensor<T, D>& x, const tensor<T, D>& weight, float epsilon = 1e-6F,
                           float offset = 0) {
  using detail::access;
  return access::make<T, D>(
      rms_norm_variable(access::of(x), {access::of(weight), epsilon, offset}));
}

template <class... A, class Fix = detail::advice<A...>>
void rms_normalize(const A&...) = delete;

/// `rms_normalize` as a layer.
template <class T, class D>
struct rms_norm {
  tensor<T, D> weight;
  float epsilon = 1e-6F;

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(rms_norm, weight),
                                     BERTH_LISTED_MEMBER(rms_norm, epsilon));
    }
  };

  tensor<T, D> operator()(const tensor<T, D>& x) const { return rms_normalize(x, weight, epsilon); }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&) const = delete;
};

namespace detail {

BERTH_LAZY variable rms_norm_variable(const variable& input, const norm_data& norm);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/norm.inl>
#endif
