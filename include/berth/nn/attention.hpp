// Scaled dot-product attention, with grouped queries (GQA) and packed sequences (varlen).
#pragma once

#include <berth/ops/layout.hpp>
#include <berth/tensor/create.hpp>

#include <optional>
#include <vector>

namespace berth {

/// If a sequence has more keys than queries, or fewer, its last query is aligned with its last key.
struct attention_options {
  /// A query sees no key after its own position.
  bool causal = false;
  /// The sliding window: a query sees only keys that are less than this far from its position.
  std::optional<std::int64_t> window{};
  /// Multiplies q k'. By default 1 / sqrt(d).
  std::optional<float> scale{};
  /// Unless it is 0, a score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
  /// Lengths of the packed sequences (varlen attention). No token attends across sequences. By
  /// default the leading axes index the sequences.
  std::vector<std::int64_t> lengths{};
  /// The same for the keys. If they are as many as the queries, the default is `lengths`.
  std::vector<std::int64_t> key_lengths{};
};

/// softmax(scale * q k') v, in the shape of `q`, which is [..., queries, heads, d]. `k` and `v` are
/// [..., keys, KV heads, d], and neighbouring query heads share a KV head (grouped-query
/// attention). A query that sees no key gives zeros. Memory is linear in the lengths. With cuDNN, a
/// device waits once for each type, shape of heads and set of options, to check cuDNN's results.
template <Floating T, Device D>
tensor<T, D> scaled_dot_product_attention(const tensor<T, D>& q, const tensor<T, D>& k,
                                          const tensor<T, D>& v,
                                          const attention_options& options = {}) {
  using detail::access;
  return access::make<T, D>(attend(access::of(q), access::of(k), access::of(v), options, nullptr));
}

/// The same with a `mask`, and without `lengths`. One of bools is a key padding mask [..., keys],
/// which is true for the keys that count. A floating-point one is a bias, which is added to the
/// capped scores, broadcasts to [..., heads, queries, keys], and may be trained.
template <Floating T, class M, Device D>
  requires Floating<M> || std::same_as<M, bool>
tensor<T, D> scaled_dot_product_attention(const tensor<T, D>& q, const tensor<T, D>& k,
                                          const tensor<T, D>& v, const tensor<M, D>& mask,
                                          const attention_options& options = {}) {
  using detail::access;
  return access::make<T, D>(
      attend(access::of(q), access::of(k), access::of(v), options, nullptr, access::of(mask)));
}

/// The same with `{.causal = true, .lengths = lengths}`, and a key for each query.
template <Floating T, Device D>
tensor<T, D> causal_attention(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const std::vector<std::int64_t>& lengths = {}) {
  using detail::access;
  return access::make<T, D>(attend_causally("causal_attention", access::of(q), access::of(k),
                                            access::of(v), {.lengths = lengths}));
}

/// Both members are differentiable.
template <class T, class D>
struct attention_result {
  tensor<T, D> output;
  /// [..., queries, heads]: of the scaled, capped scores that a query sees, or -inf without any.
  tensor<float, D> log_sum_exp;
};

/// `scaled_dot_product_attention` with the softmax's log-sum-exp (LSE). Attention with a sink is
/// the output times sigmoid(log_sum_exp - sink).
template <Floating T, Device D>
attention_result<T, D> attention_with_lse(const tensor<T, D>& q, const tensor<T, D>& k,
                                          const tensor<T, D>& v,
                                          const attention_options& options = {}) {
  using detail::access;
  detail::variable lse;
  const auto out = attend(access::of(q), access::of(k), access::of(v), options, &lse);
  return {access::make<T, D>(out), access::make<float, D>(lse)};
}

template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void scaled_dot_product_attention(const Q&, const K&, const V&,
                                  const attention_options& = {}) = delete;
template <class Q, class K, class V, Tensor M, class Fix = detail::advice<Q, K, V, M>>
void scaled_dot_product_attention(const Q&, const K&, const V&, const M&,
                                  const attention_options& = {}) = delete;
template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void causal_attention(const Q&, const K&, const V&, const std::vector<std::int64_t>& = {}) = delete;
template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void attention_with_lse(const Q&, const K&, const V&, const attention_options& = {}) = delete;

namespace detail {

class block_state;

// `lse` and `cache` may be null.
BERTH_LAZY variable attend(const variable& q, const variable& k, const variable& v,
                           const attention_options& options, variable* lse,
                           const variable& mask = {});
BERTH_LAZY variable attend_causally(const char* name, const variable& q, const variable& k,
                                    const variable& v, attention_options options,
                                    block_state* cache = nullptr, variable* lse = nullptr);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/attention.inl>
#endif
