// Rotary position embedding (RoPE), in the layout of Hugging Face checkpoints.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <optional>
#include <vector>

namespace berth {

/// For `positions` [..., tokens] and `frequencies` [r / 2], the cosines and then the sines of their
/// products: [..., tokens, r], where r is the rotary size. All layers can share the table. No
/// gradient reaches the frequencies.
template <Index I, Device D>
tensor<float, D> rotary_table(const tensor<I, D>& positions, const tensor<float, D>& frequencies) {
  using detail::access;
  return access::make<float, D>(
      rotary_array(access::of(positions).value, access::of(frequencies).value));
}

/// The same for `positions` [axes, tokens], such as rows and columns. `sections` cuts the
/// frequencies into a run for each axis. The result is [tokens, r].
template <Index I, Device D>
tensor<float, D> rotary_table(const tensor<I, D>& positions, const tensor<float, D>& frequencies,
                              const std::vector<std::int64_t>& sections) {
  using detail::access;
  return access::make<float, D>(
      sectioned_rotary_array(access::of(positions).value, access::of(frequencies).value, sections));
}

/// Applies RoPE to the first `rotary_size` elements of each head of `x` [..., tokens, heads, d], by
/// default to all d. Element i pairs with element i + rotary_size / 2. The table has that width;
/// for a rotary size of 0 it is not read.
template <Floating T, Device D>
tensor<T, D> rope(const tensor<T, D>& x, const tensor<float, D>& table,
                  std::optional<std::int64_t> rotary_size = {}) {
  using detail::access;
  const detail::variable& angles = rotary_size == 0 ? access::raw(table) : access::of(table);
  return access::make<T, D>(rope_variable(access::of(x), angles.value, rotary_size));
}

template <class... A, class Fix = detail::advice<A...>>
void rotary_table(const A&...) = delete;
template <class P, class F, class Fix = detail::advice<P, F>>
void rotary_table(const P&, const F&, const std::vector<std::int64_t>&) = delete;
template <class... A, class Fix = detail::advice<A...>>
void rope(const A&...) = delete;

namespace detail {

BERTH_LAZY array rotary_array(const array& given, const array& frequencies);
BERTH_LAZY array sectioned_rotary_array(const array& positions, const array& frequencies,
                                        const std::vector<i64>& sections);
BERTH_LAZY variable rope_variable(const variable& x, const array& given,
                                  std::optional<i64> rotary_size);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/rope.inl>
#endif
