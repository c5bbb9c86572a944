// Dropout whose mask is a function of a seed, so that it is never stored and always repeats.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth {

/// Zeroes each element with the given probability, and scales the others to keep the mean.
template <Floating T, Device D>
tensor<T, D> dropout(const tensor<T, D>& x, float probability, std::uint64_t seed) {
  using detail::access;
  return access::make<T, D>(dropout_variable(access::of(x), {probability, seed}));
}

template <class X, class... Rest, class Fix = detail::floating_advice<X>>
  requires(!detail::Distributed<X> || !Floating<typename X::value_type>)
void dropout(const X&, const Rest&...) = delete;

namespace detail {

struct dropout_mask {
  float probability = 0;
  u64 seed = 0;
  array keys{};          ///< one for each row; optional
  i64 first_column = 0;  ///< of a shard, in the whole tensor

  BERTH_LAZY array operator()(const array& given) const;
};

BERTH_LAZY void check_probability(float probability);

/// `keys` has one element for each row of an array of shape `x`, or is absent.
BERTH_LAZY void check_keys(const array& keys, const shape& x);

BERTH_LAZY variable dropout_variable(const variable& x, const dropout_mask& mask);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/dropout.inl>
#endif
