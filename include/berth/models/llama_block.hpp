// One block of a Llama, with transformers' names for its members.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/rope.hpp>
#include <berth/nn/sublayer.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

/// It computes what a `transformer_block` does.
template <class T, class D>
struct llama_block {
  struct attention {
    BOOST_HANA_DEFINE_STRUCT(attention, (linear<T, D>, q_proj), (linear<T, D>, k_proj),
                             (linear<T, D>, v_proj), (linear<T, D>, o_proj),
                             (rms_norm<T, D>, q_norm),
                             (rms_norm<T, D>, k_norm));  ///< only Qwen3's have a weight
  };

  struct feed_forward {
    BOOST_HANA_DEFINE_STRUCT(feed_forward, (linear<T, D>, gate_proj), (linear<T, D>, up_proj),
                             (linear<T, D>, down_proj));
  };

  BOOST_HANA_DEFINE_STRUCT(llama_block, (rms_norm<T, D>, input_layernorm), (attention, self_attn),
                           (rms_norm<T, D>, post_attention_layernorm), (feed_forward, mlp));

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    const auto& [q, k, v, o, q_norm, k_norm] = self_attn;
    const auto& [gate, up, down] = mlp;
    return transformer_block<T, D>{{input_layernorm, {q, k, v}, o, q_norm, k_norm},
                                   {post_attention_layernorm, {gate, up}, down}}(x, context);
  }
};

}  // namespace berth
