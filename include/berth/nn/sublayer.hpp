// The residual sublayer, which is half of a transformer's block, and its mixers.
#pragma once

#include <berth/nn/cache.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/norm.hpp>

namespace berth {

/// What all blocks on a device need to know of a batch's tokens. Derive from it to add your own.
template <class D>
struct sequence_context {
  tensor<float, D> rotary;               ///< from `rotary_table`: [tokens, rotary size]
  tensor<std::int64_t, D> dropout_keys;  ///< without a value, no adapter drops out
  std::vector<std::int64_t> lengths;     ///< of the packed sequences
  tensor<float, D> window_rotary{};      ///< if it has a value, the table of layers with a window
  generation_state<D> cache{};           ///< has a value while generating; each block gets its own
  tensor<float, D> loss_scale{};  ///< the batch's, if it has one, for a block's auxiliary loss
};

/// x + multiplier * output_norm(output(mixer(inputs(norm(x))))).
///
/// The mixer is any differentiable function `mixer(projected, context, extra...)` from
/// [tokens, outputs of all inputs] to [tokens, width]. The norm, the input projections and their
/// adapters are fused before it, and the output projection and the residual addition after it.
/// berth's own mixers are fused with both sides.
template <class T, class D, class Mixer>
struct residual_sublayer {
  rms_norm<T, D> norm;
  /// Their outputs lie side by side. Without any, the mixer gets norm(x).
  std::vector<linear<T, D>> inputs{};
  Mixer mixer{};
  linear<T, D> output{};         ///< left out if its weight has no value
  rms_norm<T, D> output_norm{};  ///< likewise; with it, the two are sandwich norms
  float norm_offset = 0;         ///< both norms scale by this plus their weight
  float multiplier = 1;

  /// [tokens, hidden] to the same. `extra` goes to the mixer, which may also write to it.
  template <std::derived_from<sequence_context<D>> Context, class... Extra>
    requires(!detail::Mixed<tensor<T, D>, std::remove_cvref_t<Extra>...>)
  tensor<T, D> operator()(const tensor<T, D>& x, const Context& context, Extra&&... extra) const {
    return detail::access::make<T, D>(apply_sublayer(
        x, detail::erase_sublayer(*this, context, multiplier), mixer, context, extra...));
  }

  template <class X, class Context, class... Extra,
            class Fix = detail::advice<X, Context, linear<T, D>>>
  void operator()(const X&, const Context&, Extra&&...) const = delete;

  template <class Context, class... Extra,
            class Fix = detail::device_advice<D, std::remove_cvref_t<Extra>...>>
  void operator()(const tensor<T, D>&, const Context&, Extra&&...) const = delete;
};

/// A layer's part in cross-layer KV sharing. Its sublayer is called as `layer(x, context, kv)`,
/// where `kv` is the finished keys and values side by side: [tokens, 2 * KV heads * head size].
enum class kv_sharing : std::uint8_t {
  none,      ///< it leaves `kv` alone
  produces,  ///< it sets `kv`
  consumes   ///< its only input is q, and it attends to `kv`
};

/// Attention within each sequence, through `context.cache`: attention(rope(q), rope(k), v). Its
/// inputs are q, k and v, or one layer whose outputs are all three, in that order.
template <class T, class D>
struct attention_mixer {
  rms_norm<T, D> query_norm{}, key_norm{};  ///< optional: of each head, before RoPE (QK-norm)
  float norm_offset = 0;                    ///< all norms scale by this plus their weight

  // As in `attention_options`.
  std::optional<std::int64_t> window{};
  std::optional<float> scale{};
  float softcap = 0;
  bool causal = true;

  std::optional<std::int64_t> head_size{};  ///< by default the width of the rotary table
  /// RoPE applies to so many elements of each head: by default all, and with 0 none.
  std::optional<std::int64_t> rotary_size{};
  /// The query heads. Only a direct call needs them; a sublayer knows them from its layers.
  std::optional<std::int64_t> heads{};

  rms_norm<T, D> value_norm{};  ///< optional: of each head
  /// The inputs have no v. The values are the keys before their norm and RoPE.
  bool keys_are_values = false;
  tensor<float, D> query_scale{};  ///< optional: a factor for each token, without a gradient
  kv_sharing sharing = kv_sharing::none;

  /// For use within a mixer of your own: q, k and v side by side, to [tokens, heads * head size].
  tensor<T, D> operator()(const tensor<T, D>& qkv, const sequence_context<D>& context) const {
    using detail::access;
    return access::make<T, D>(mix(access::of(qkv), *this, context));
  }

  template <class... X, class Fix = detail::advice<X..., attention_mixer>>
  void operator()(const X&...) const = delete;
};

/// What a gated MLP applies to its gate.
enum class gate_activation : std::uint8_t { silu, gelu_tanh };

/// activation(gate) * up: SwiGLU or GeGLU. Its inputs are the gate and `up`, or one layer whose
/// outputs are both, in that order.
struct gated_mixer {
  gate_activation activation = gate_activation::silu;

  /// For use within a mixer of your own: [tokens, 2 * width] to [tokens, width].
  template <Floating T, Device D>
  tensor<T, D> operator()(const tensor<T, D>& gate_up,
                          const sequence_context<D>& /*context*/) const {
    using detail::access;
    return access::make<T, D>(gate_variable(access::of(gate_up), activation));
  }
};

/// A `residual_sublayer` around an `attention_mixer`, with the members of both in one struct.
template <class T, class D>
struct attention_sublayer {
  rms_norm<T, D> norm;
  std::vector<linear<T, D>> inputs;
  linear<T, D> output;
  rms_norm<T, D> query_norm{}, key_norm{}, output_norm{};
  float norm_offset = 0;  ///< of all four norms
  std::optional<std::int64_t> window{};
  std::optional<float> scale{};
  float softcap = 0;
  bool causal = true;
  std::optional<std::int64_t> head_size{}, rotary_size{};

  attention_mixer<T, D> mixer() const {
    return {query_norm, key_norm, norm_offset, window,     scale,
            softcap,    causal,   head_size,   rotary_size};
  }

  residual_sublayer<T, D, attention_mixer<T, D>> as_residual() const {
    return {norm, inputs, mixer(), output, output_norm, norm_offset};
  }

  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    return detail::access::make<T, D>(
        apply_sublayer(x, detail::erase_sublayer(*this, context), mixer(), context));
  }

  template <class... X, class Fix = detail::advice<X..., attention_sublayer>>
  void operator()(const X&...) const = delete;
};

/// A `residual_sublayer` around a `gated_mixer`, likewise.
template <class T, class D>
struct feed_forward_sublayer {
  rms_norm<T, D> norm;
  std::vector<linear<T, D>> inputs;
  linear<T, D> output;
  rms_norm<T, D> output_norm{};
  float norm_offset = 0;
  gate_activation activation = gate_activation::silu;

  residual_sublayer<T, D, gated_mixer> as_residual() const {
    return {norm, inputs, {activation}, output, output_norm, norm_offset};
  }

  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    return detail::access::make<T, D>(apply_sublayer(x, detail::erase_sublayer(*this, context),
                                                     gated_mixer{activation}, context));
  }

  template <class... X, class Fix = detail::advice<X..., feed_forward_sublayer>>
  void operator()(const X&...) const = delete;
};

/// Attention, and then a gated MLP: Llama's block.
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

namespace detail {

/// An `attention_mixer`, with what it takes from the context.
struct attention_data {
  norm_data q_norm, k_norm;
  array rotary;
  attention_options options;
  block_state* cache;
  std::optional<i64> head_size, rotary_size, heads;
  norm_data v_norm;
  bool keys_are_values;
  array query_scale;
  kv_sharing sharing;
  variable* shared = nullptr;  ///< the argument `kv`, if the layer was given one
};

BERTH_LAZY variable sublayer_variable(const variable& x, const sublayer_data& layers,
                                      const std::function<variable(variable)>& mixer);
BERTH_LAZY variable attention_sublayer_variable(const variable& x, const sublayer_data& layers,
                                                const attention_data& mixer);
BERTH_LAZY variable gated_sublayer_variable(const variable& x, const sublayer_data& layers,
                                            gate_activation activation);
BERTH_LAZY variable attention_mixer_variable(const variable& qkv, const attention_data& mixer);
BERTH_LAZY variable gate_variable(const variable& gate_up, gate_activation activation);

template <class T, class D>
attention_data erase_mixer(const attention_mixer<T, D>& own, const sequence_context<D>& context) {
  const bool own_table = own.window && context.window_rotary.has_value();
  return {erase_norm(own.query_norm, own.norm_offset),
          erase_norm(own.key_norm, own.norm_offset),
          access::raw(own_table ? context.window_rotary : context.rotary).value,
          {own.causal, own.window, own.scale, own.softcap, context.lengths},
          access::of(context.cache),
          own.head_size,
          own.rotary_size,
          own.heads,
          erase_norm(own.value_norm, own.norm_offset),
          own.keys_are_values,
          access::raw(own.query_scale).value,
          own.sharing};
}

template <class T, class D>
variable mix(const variable& qkv, const attention_mixer<T, D>& mixer,
             const sequence_context<D>& context) {
  return attention_mixer_variable(qkv, erase_mixer(mixer, context));
}

/// Each of berth's own mixers has an overload, which fuses it with the sublayer.
template <class T, class D, class Mixer, class Context, class... Extra>
variable apply_sublayer(const tensor<T, D>& x, const sublayer_data& layers, const Mixer& mixer,
                        const Context& context, Extra&... extra) {
  return sublayer_variable(access::of(x), layers, [&](variable projected) {
    const tensor<T, D> mixed = mixer(access::make<T, D>(std::move(projected)), context, extra...);
    return access::of(mixed);
  });
}

template <class T, class D, class Context>
variable apply_sublayer(const tensor<T, D>& x, const sublayer_data& layers,
                        const attention_mixer<T, D>& mixer, const Context& context) {
  return attention_sublayer_variable(access::of(x), layers, erase_mixer(mixer, context));
}

template <class T, class D, class Context>
variable apply_sublayer(const tensor<T, D>& x, const sublayer_data& layers,
                        const attention_mixer<T, D>& mixer, const Context& context,
                        tensor<T, D>& kv) {
  attention_data data = erase_mixer(mixer, context);
  data.shared = &access::raw(kv);
  return attention_sublayer_variable(access::of(x), layers, data);
}

template <class T, class D, class Context>
variable apply_sublayer(const tensor<T, D>& x, const sublayer_data& layers,
                        const gated_mixer& mixer, const Context& /*context*/) {
  return gated_sublayer_variable(access::of(x), layers, mixer.activation);
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/sublayer.inl>
#endif
