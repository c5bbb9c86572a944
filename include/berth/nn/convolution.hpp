// The short, depthwise causal convolution of Mamba and Gated DeltaNet.
#pragma once

#include <berth/nn/cache.hpp>
#include <berth/nn/detail/layer_data.hpp>

namespace berth {

/// y[t] = the sum of weight[j] * x[t - taps + 1 + j], for each channel, computed in float. Inputs
/// before the start of a sequence are zeros.
template <class T, class D>
struct causal_convolution {
  tensor<T, D> weight;  ///< [channels, taps] or [channels, 1, taps], with at most 4 taps
  bool silu = false;    ///< applies SiLU to the result

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(causal_convolution, weight),
                                     BERTH_LISTED_MEMBER(causal_convolution, silu));
    }
  };

  /// [tokens, channels] to the same, for packed sequences of these `lengths`: by default one. A
  /// `state` with a value keeps each sequence's latest inputs.
  tensor<T, D> operator()(const tensor<T, D>& x, const std::vector<std::int64_t>& lengths = {},
                          const generation_state<D>& state = {}) const {
    using detail::access;
    return access::make<T, D>(
        convolution_variable(access::of(x), access::of(weight), silu, lengths, access::of(state)));
  }

  template <class X, class State = D, class Fix = detail::advice<X, State, causal_convolution>>
  void operator()(const X&, const std::vector<std::int64_t>& = {},
                  const State& = {}) const = delete;
};

namespace detail {

BERTH_LAZY variable convolution_variable(const variable& x, const variable& weight, bool silu,
                                         const std::vector<i64>& lengths, block_state* state);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/convolution.inl>
#endif
