// Rotary position embedding, in the layout of Hugging Face checkpoints.
#pragma once

#include <berth/nn/detail/erased.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {

/// For `positions` [..., tokens] and `frequencies` [d / 2], the cosines and then the sines of their
/// products: [..., tokens, d]. All layers can share it. It is a constant: no gradient reaches the
/// frequencies.
template <Index I, Device D>
tensor<float, D> rotary_table(const tensor<I, D>& positions, const tensor<float, D>& frequencies) {
  using detail::access;
  return access::make<float, D>(
      detail::rotary_array(access::of(positions).value, access::of(frequencies).value));
}

/// Turns element i of each head of `x` [..., tokens, heads, d] with element i + d / 2.
template <Floating T, Device D>
tensor<T, D> rope(const tensor<T, D>& x, const tensor<float, D>& table) {
  using detail::access;
  return access::make<T, D>(detail::rope_variable(access::of(x), access::of(table).value));
}

template <class... A, class Fix = detail::advice<A...>>
void rotary_table(const A&...) = delete;
template <class... A, class Fix = detail::advice<A...>>
void rope(const A&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/impl/rope.hpp>
#endif
