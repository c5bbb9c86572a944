// Causal attention with grouped queries.
#pragma once

#include <berth/ops/layout.hpp>
#include <berth/tensor/create.hpp>

#include <vector>

namespace berth {
namespace detail {

class attention_engine;

/// q is [tokens, heads, d], and the lengths add up to the tokens. `engine` is optional.
variable attend_packed(const variable& q, const variable& k, const variable& v,
                       const std::vector<i64>& lengths, attention_engine* engine);

variable attend(const variable& q, const variable& k, const variable& v, std::vector<i64> lengths);

}  // namespace detail

/// softmax(q k' / sqrt(d)) v, where each token sees itself and those before it in its sequence.
/// `q` is [..., tokens, heads, d]; `k` and `v` may have fewer heads, each shared by a group of
/// neighbouring query heads. `lengths` cuts packed tokens into sequences. Memory is linear in them.
/// With cuDNN, a device waits once for each type and shape of heads, to check cuDNN's results.
template <Floating T, Device D>
tensor<T, D> causal_attention(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const std::vector<std::int64_t>& lengths = {}) {
  using detail::access;
  return access::make<T, D>(detail::attend(access::of(q), access::of(k), access::of(v), lengths));
}

template <class Q, class K, class V, class Fix = detail::advice<Q, K, V>>
void causal_attention(const Q&, const K&, const V&, const std::vector<std::int64_t>& = {}) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/impl/attention.hpp>
#endif
