// One transformer block of the Llama family. Members have the names that checkpoints use.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/sublayer.hpp>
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

namespace detail {

/// A `llama_block` with its types erased.
struct block_data {
  attention_sublayer_data attention;
  sublayer_data feed_forward;

  void join_weights() {
    for (layer_group* group :
         {&attention.inner, &attention.outer, &feed_forward.inner, &feed_forward.outer})
      detail::join_weights(*group);
  }

  /// With `only_graph`, the result serves only to start a backward pass.
  template <class D>
  variable operator()(const variable& x, const sequence_context<D>& context,
                      bool only_graph = false) const {
    const array& keys = access::raw(context.dropout_keys).value;
    const array& rotary = access::of(context.rotary).value;
    return feed_forward_sublayer(attention_sublayer(x, attention, rotary, context.lengths, keys),
                                 feed_forward, keys, only_graph);
  }
};

}  // namespace detail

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
    return detail::access::make<T, D>(erased()(detail::access::of(x), context));
  }

 private:
  friend struct detail::access;

  detail::block_data erased() const {
    using detail::access;
    const auto norm = [](const rms_norm<T, D>& layer) {
      return detail::norm_data{access::of(layer.weight), layer.epsilon};
    };
    const auto head_norm = [&](const rms_norm<T, D>& layer) {
      return layer.weight.has_value() ? norm(layer) : detail::norm_data{};
    };
    const auto group = [](const auto&... layers) {
      return detail::layer_group{{access::of(layers)...}};
    };
    return {
        {{norm(input_layernorm), group(self_attn.q_proj, self_attn.k_proj, self_attn.v_proj),
          group(self_attn.o_proj)},
         head_norm(self_attn.q_norm),
         head_norm(self_attn.k_norm)},
        {norm(post_attention_layernorm), group(mlp.gate_proj, mlp.up_proj), group(mlp.down_proj)}};
  }
};

}  // namespace berth
