// Dropout whose mask is a function of a seed, so that it is never stored and always repeats.
#pragma once

#include <berth/nn/detail/erased.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {

/// Zeroes each element with the given probability, and scales the others to keep the mean.
template <Floating T, Device D>
tensor<T, D> dropout(const tensor<T, D>& x, float probability, std::uint64_t seed) {
  using detail::access;
  return access::make<T, D>(detail::dropout_variable(access::of(x), {probability, seed}));
}

template <class X, class... Rest, class Fix = detail::floating_advice<X>>
  requires(!detail::Distributed<X> || !Floating<typename X::value_type>)
void dropout(const X&, const Rest&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/dropout.inl>
#endif
