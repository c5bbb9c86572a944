// The two halves of a transformer's block. Each is one node of the graph, which lays out the arrays
// in between, and so is faster and smaller than the same layers called one by one.
#pragma once

#include <berth/nn/detail/sublayer.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/norm.hpp>

namespace berth {

/// What all blocks on a device need to know of a batch's tokens.
template <class D>
struct sequence_context {
  tensor<float, D> rotary;               ///< from `rotary_table`: [tokens, head size]
  tensor<std::int64_t, D> dropout_keys;  ///< without a value, no adapter drops out
  std::vector<std::int64_t> lengths;     ///< of the rows that are packed end to end
  tensor<float, D> window_rotary{};      ///< if it has a value, the table of layers with a window
  key_value_cache<D> cache{};            ///< has a value while generating; each block gets its own
  tensor<float, D> loss_scale{};  ///< the batch's, if it has one, for a block's auxiliary loss
};

/// x + output_norm(output(attention(rope(q), rope(k), v))), where q, k and v come from norm(x).
/// Attention stays within each row. The norms after the first are optional.
template <class T, class D>
struct attention_sublayer {
  rms_norm<T, D> norm;
  /// q, k and v; or one layer whose outputs are all three, in that order.
  std::vector<linear<T, D>> inputs;
  linear<T, D> output;
  rms_norm<T, D> query_norm{}, key_norm{};  ///< of each head, before RoPE
  rms_norm<T, D> output_norm{};
  float norm_offset = 0;  ///< every norm scales by this plus its weight

  // As in `attention_options`.
  std::optional<std::int64_t> window{};
  std::optional<float> scale{};
  float softcap = 0;
  bool causal = true;
  std::optional<std::int64_t> head_size{}, rotary_size{};

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    using detail::access;
    const bool own_table = window && context.window_rotary.has_value();
    return access::make<T, D>(detail::attention_half(
        access::of(x), detail::erase_sublayer(*this),
        {.q_norm = detail::erase_norm(query_norm, norm_offset),
         .k_norm = detail::erase_norm(key_norm, norm_offset),
         .rotary = access::raw(own_table ? context.window_rotary : context.rotary).value,
         .options = {.causal = causal,
                     .window = window,
                     .scale = scale,
                     .softcap = softcap,
                     .lengths = context.lengths},
         .cache = access::of(context.cache),
         .head_size = head_size,
         .rotary_size = rotary_size},
        access::raw(context.dropout_keys).value));
  }

  template <class... X, class Fix = detail::advice<X..., attention_sublayer>>
  void operator()(const X&...) const = delete;
};

/// What a feed-forward layer applies to its gate.
enum class gate_activation : std::uint8_t { silu, gelu_tanh };

/// x + output_norm(output(activation(gate) * up)), where the gate and `up` come from norm(x).
template <class T, class D>
struct feed_forward_sublayer {
  rms_norm<T, D> norm;
  /// The gate and `up`; or one layer whose outputs are both, in that order.
  std::vector<linear<T, D>> inputs;
  linear<T, D> output;
  rms_norm<T, D> output_norm{};  ///< left out if its weight has no value
  float norm_offset = 0;         ///< every norm scales by this plus its weight
  gate_activation activation = gate_activation::silu;

  /// [tokens, hidden] to the same. Of the context it needs only the dropout keys.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    using detail::access;
    using curve = detail::gate_curve;
    return access::make<T, D>(detail::feed_forward_half(
        access::of(x), detail::erase_sublayer(*this),
        activation == gate_activation::silu ? curve{} : curve::gelu_tanh(),
        access::raw(context.dropout_keys).value));
  }

  template <class... X, class Fix = detail::advice<X..., feed_forward_sublayer>>
  void operator()(const X&...) const = delete;
};

/// One after the other: the block of every built-in family.
template <class T, class D>
struct transformer_block {
  attention_sublayer<T, D> attention;
  feed_forward_sublayer<T, D> feed_forward;

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    return feed_forward(attention(x, context), context);
  }

  template <class... X, class Fix = detail::advice<X..., transformer_block>>
  void operator()(const X&...) const = delete;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/sublayer.inl>
#endif
