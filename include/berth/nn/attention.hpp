// Attention with grouped queries.
#pragma once

#include <berth/nn/detail/erased.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/create.hpp>

#include <optional>
#include <vector>

namespace berth {

/// Where a row has more keys than queries, or fewer, its last query stands at its last key.
struct attention_options {
  /// A query sees no key after its own position.
  bool causal = false;
  /// A query sees only keys that are less than this far from its position.
  std::optional<std::int64_t> window{};
  /// Multiplies q k'. By default 1 / sqrt(d).
  std::optional<float> scale{};
  /// Unless it is 0, a score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
  /// Cuts packed queries into rows that never see each other. By default, leading axes are rows.
  std::vector<std::int64_t> lengths{};
  /// The same for the keys. If they are as many as the queries, the default is `lengths`.
  std::vector<std::int64_t> key_lengths{};
};

/// softmax(scale * q k') v, in the shape of `q`, which is [..., queries, heads, d]. `k` and `v` are
/// [..., keys, key heads, d], and each key head is shared by a group of neighbouring heads. A query
/// that sees no key gives zeros. Memory is linear in the lengths. With cuDNN, a device waits once
/// for each type, shape of heads and set of options, to check cuDNN's results.
template <Floating T, Device D>
tensor<T, D> scaled_dot_product_attention(const tensor<T, D>& q, const tensor<T, D>& k,
                                          const tensor<T, D>& v,
                                          const attention_options& options = {}) {
  using detail::access;
  return access::make<T, D>(detail::attend(access::of(q), access::of(k), access::of(v), options));
}

/// The same with `{.causal = true, .lengths = lengths}`, and a key for each query.
template <Floating T, Device D>
tensor<T, D> causal_attention(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const std::vector<std::int64_t>& lengths = {}) {
  using detail::access;
  return access::make<T, D>(
      detail::attend_causally(access::of(q), access::of(k), access::of(v), lengths));
}

template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void scaled_dot_product_attention(const Q&, const K&, const V&,
                                  const attention_options& = {}) = delete;
template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void causal_attention(const Q&, const K&, const V&, const std::vector<std::int64_t>& = {}) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/attention.inl>
#endif
