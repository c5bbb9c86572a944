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

/// The same for `positions` [axes, tokens], such as rows and columns. `sections` cuts the
/// frequencies into a run for each axis. The result is [tokens, d].
template <Index I, Device D>
tensor<float, D> rotary_table(const tensor<I, D>& positions, const tensor<float, D>& frequencies,
                              const std::vector<std::int64_t>& sections) {
  using detail::access;
  return access::make<float, D>(detail::sectioned_rotary_array(
      access::of(positions).value, access::of(frequencies).value, sections));
}

/// Turns element i of each head of `x` [..., tokens, heads, d] with element i + d / 2.
template <Floating T, Device D>
tensor<T, D> rope(const tensor<T, D>& x, const tensor<float, D>& table) {
  using detail::access;
  return access::make<T, D>(detail::rope_variable(access::of(x), access::of(table).value));
}

template <class... A, class Fix = detail::advice<A...>>
void rotary_table(const A&...) = delete;
template <class P, class F, class Fix = detail::advice<P, F>>
void rotary_table(const P&, const F&, const std::vector<std::int64_t>&) = delete;
template <class... A, class Fix = detail::advice<A...>>
void rope(const A&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/rope.inl>
#endif
