// The gated delta rule, a linear attention, and Gated DeltaNet's mixer around it.
#pragma once

#include <berth/nn/convolution.hpp>
#include <berth/nn/sublayer.hpp>

namespace berth {

/// Each head has a float state S of [key size, value size], which is zero at the start of each
/// packed sequence. For each token in turn:
///
///     S = exp(log_decay) S;   S += k (beta (v - S' k))';   result = S' q / sqrt(key size)
///
/// `q` and `k` are [tokens, key heads, key size], with a key size of at most 128, and are first
/// divided by sqrt(sum of squares + 1e-6). `v` and the result are [tokens, heads, value size], and
/// neighbouring heads share a key head. `log_decay` and `beta` are [tokens, heads].
///
/// It runs on chunks of 64 tokens as GEMMs, so time and memory are linear. Without `lengths`, the
/// tokens are one sequence. A `state` with a value keeps each sequence's S.
template <Floating T, Device D>
tensor<T, D> gated_delta_rule(const tensor<T, D>& q, const tensor<T, D>& k, const tensor<T, D>& v,
                              const tensor<float, D>& log_decay, const tensor<float, D>& beta,
                              const std::vector<std::int64_t>& lengths = {},
                              const generation_state<D>& state = {}) {
  using detail::access;
  return access::make<T, D>(delta_rule_variable(access::of(q), access::of(k), access::of(v),
                                                access::of(log_decay), access::of(beta), lengths,
                                                access::of(state)));
}

template <class Q, class K, class V, class Decay, class Beta, class State = Q,
          class Fix = detail::advice<Q, K, V, Decay, Beta, State>>
void gated_delta_rule(const Q&, const K&, const V&, const Decay&, const Beta&,
                      const std::vector<std::int64_t>& = {}, const State& = {}) = delete;

/// Gated DeltaNet's mixer, as in Qwen3.5, through `context.cache`. Its inputs are q, k, v, z, a
/// and b, in that order. The first three pass the convolution, and the result is
///
///     norm(gated_delta_rule(q, k, v, -exp(a_log) softplus(a + dt_bias), sigmoid(b))) * silu(z)
///
/// It keeps only its input and the rule's result for the backward pass.
template <class T, class D>
struct gated_delta_mixer {
  causal_convolution<T, D> convolution;
  tensor<T, D> a_log, dt_bias;  ///< [heads]
  rms_norm<T, D> norm;          ///< of each head, with a weight of [value size]
  std::int64_t key_heads = 1;

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(gated_delta_mixer, convolution),
                                     BERTH_LISTED_MEMBER(gated_delta_mixer, a_log),
                                     BERTH_LISTED_MEMBER(gated_delta_mixer, dt_bias),
                                     BERTH_LISTED_MEMBER(gated_delta_mixer, norm),
                                     BERTH_LISTED_MEMBER(gated_delta_mixer, key_heads));
    }
  };

  /// The inputs side by side, to [tokens, heads * value size].
  tensor<T, D> operator()(const tensor<T, D>& inputs, const sequence_context<D>& context) const {
    using detail::access;
    return access::make<T, D>(delta_mixer_variable(access::of(inputs),
                                                   {access::of(convolution.weight),
                                                    access::of(a_log),
                                                    access::of(dt_bias),
                                                    {access::of(norm.weight), norm.epsilon},
                                                    key_heads,
                                                    convolution.silu},
                                                   context.lengths, access::of(context.cache)));
  }

  template <class X, class Context, class Fix = detail::advice<X, Context, gated_delta_mixer>>
    requires(!std::derived_from<Context, sequence_context<D>> || !std::same_as<X, tensor<T, D>>)
  void operator()(const X&, const Context&) const = delete;
};

namespace detail {

struct delta_mixer_data {
  variable convolution, a_log, dt_bias;
  norm_data norm;
  i64 key_heads;
  bool silu;
};

BERTH_LAZY variable delta_rule_variable(const variable& q, const variable& k, const variable& v,
                                        const variable& log_decay, const variable& beta,
                                        const std::vector<i64>& lengths, block_state* state);

BERTH_LAZY variable delta_mixer_variable(const variable& inputs, const delta_mixer_data& mixer,
                                         const std::vector<i64>& lengths, block_state* state);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/delta_rule.inl>
#endif
