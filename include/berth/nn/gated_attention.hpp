// Attention with a sigmoid gate on its result, as in Qwen3.5.
#pragma once

#include <berth/nn/sublayer.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>

namespace berth {

/// attention(q, k, v) * sigmoid(gate). Its inputs are the queries with their gates, k and v. Within
/// each head, the query comes first and then its gate.
template <class T, class D>
struct gated_attention_mixer {
  attention_mixer<T, D> attention;  ///< with its `heads` and its `head_size`

  /// The inputs side by side, to [tokens, heads * head size].
  tensor<T, D> operator()(const tensor<T, D>& inputs, const sequence_context<D>& context) const {
    const std::int64_t heads = attention.heads.value_or(0), size = attention.head_size.value_or(0);
    detail::require(heads > 0 && size > 0,
                    "gated_attention_mixer: its attention needs `heads` and `head_size`");
    const shape& extents = inputs.shape();
    detail::require(extents.rank() == 2 && extents[1] > 2 * heads * size,
                    "gated_attention_mixer: the input has shape ", extents, ", not [tokens, ",
                    2 * heads * size, " queries and gates, k and v]");
    const auto parts = split(inputs, 1, {2 * heads * size, extents[1] - 2 * heads * size});
    const auto halves = split(reshape(parts[0], {extents[0], heads, 2 * size}), 2, {size, size});
    const shape rows{extents[0], heads * size};
    const auto mixed = attention(concatenate(reshape(halves[0], rows), parts[1], 1), context);
    return mixed * reshape(sigmoid(halves[1]), rows);
  }

  template <class X, class Context, class Fix = detail::advice<X, Context, gated_attention_mixer>>
    requires(!std::derived_from<Context, sequence_context<D>> || !std::same_as<X, tensor<T, D>>)
  void operator()(const X&, const Context&) const = delete;
};

}  // namespace berth
