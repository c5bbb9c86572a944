// Attention with learned sinks.
#pragma once

#include <berth/nn/rope.hpp>
#include <berth/nn/sublayer.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

/// Causal attention with RoPE, in which each query head's softmax has one more logit, without a
/// value. Its inputs are q, k and v. The head size is the rotary table's width.
template <class T, class D>
struct sink_attention_mixer {
  tensor<T, D> sinks;  ///< [heads]; they are not scaled
  std::optional<std::int64_t> window{};

  /// q, k and v side by side, to [tokens, heads * head size].
  tensor<T, D> operator()(const tensor<T, D>& qkv, const sequence_context<D>& context) const {
    const shape& extents = qkv.shape();
    detail::require(sinks.shape().rank() == 1, "sink_attention_mixer: the sinks have shape ",
                    sinks.shape(), ", not [heads]");
    const std::int64_t heads = sinks.size(), size = context.rotary.shape()[-1];
    const std::int64_t rest = extents.rank() == 2 ? extents[1] - heads * size : 0;
    detail::require(size > 0 && rest > 0 && rest % (2 * size) == 0,
                    "sink_attention_mixer: the input has shape ", extents, ", not [tokens, ", heads,
                    " query heads of ", size, " and as many keys as values]");
    const std::int64_t key_heads = rest / (2 * size);
    const auto parts = split(reshape(qkv, {extents[0], heads + 2 * key_heads, size}), 1,
                             {heads, key_heads, key_heads});
    const auto [out, lse] = cached_attention_with_lse(
        rope(parts[0], context.rotary), rope(parts[1], context.rotary), parts[2], context.cache,
        {.window = window, .lengths = context.lengths});
    const auto kept = cast<T>(sigmoid(lse - cast<float>(sinks)));
    return reshape(out * unsqueeze(kept, 2), {extents[0], heads * size});
  }

  template <class... X, class Fix = detail::advice<X..., sink_attention_mixer>>
  void operator()(const X&...) const = delete;
};

}  // namespace berth
