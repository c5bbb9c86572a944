// One transformer block of the Llama family. Members have the names that checkpoints use.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/norm.hpp>
#include <berth/nn/rope.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

/// What all blocks on a device need to know of a batch's tokens.
template <class D>
struct sequence_context {
  tensor<float, D> rotary;
  tensor<std::int64_t, D> dropout_keys;
  std::vector<std::int64_t> lengths;
};

/// One decoder block, with transformers' names for its members.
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
    const auto& keys = context.dropout_keys;
    const auto attended = x + attend(input_layernorm(x), context);
    const auto normed = post_attention_layernorm(attended);
    const auto gate = mlp.gate_proj(normed, keys);
    return attended + mlp.down_proj.gated(gate, mlp.up_proj(normed, keys), keys);
  }

 private:
  tensor<T, D> attend(const tensor<T, D>& x, const sequence_context<D>& context) const {
    const std::int64_t tokens = x.shape()[0];
    const std::int64_t size = context.rotary.shape()[-1];
    const auto heads = [&](const linear<T, D>& projection) {
      return reshape(projection(x, context.dropout_keys),
                     {tokens, projection.weight.shape()[0] / size, size});
    };
    const auto turned = [&](const linear<T, D>& projection, const rms_norm<T, D>& norm) {
      const auto plain = heads(projection);
      return rope(norm.weight.has_value() ? norm(plain) : plain, context.rotary);
    };
    const auto q = turned(self_attn.q_proj, self_attn.q_norm);
    const auto k = turned(self_attn.k_proj, self_attn.k_norm);
    const auto mixed = causal_attention(q, k, heads(self_attn.v_proj), context.lengths);
    return self_attn.o_proj(reshape(mixed, {tokens, q.shape()[1] * size}), context.dropout_keys);
  }
};

}  // namespace berth
