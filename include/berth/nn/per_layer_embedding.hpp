// Per-layer embeddings (PLE): each block gets a narrow input of its own for every token.
#pragma once

#include <berth/nn/embedding.hpp>
#include <berth/nn/linear.hpp>
#include <berth/nn/norm.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>

#include <cmath>
#include <numbers>

namespace berth {

/// (sqrt(width) * table(ids) + norm(projection(x) / sqrt(hidden))) / sqrt(2)
template <class T, class D>
struct per_layer_embedding {
  embedding<T, D> table;    ///< [vocabulary, blocks * width]
  linear<T, D> projection;  ///< [blocks * width, hidden]
  rms_norm<T, D> norm;      ///< [width]

  /// From the tokens' embeddings [tokens, hidden] and `ids` to [tokens, blocks, width]. `keys` are
  /// for the adapter's dropout.
  tensor<T, D> operator()(const tensor<T, D>& x, const tensor<std::int32_t, D>& ids,
                          const tensor<std::int64_t, D>& keys = {}) const {
    const std::int64_t width = norm.weight.shape()[0];
    const auto by_block = [&](const tensor<T, D>& y) {
      return reshape(y, {y.shape()[0], y.shape()[1] / width, width});
    };
    const auto root = [](std::int64_t size) { return std::sqrt(static_cast<float>(size)); };
    const auto projected = norm(by_block(projection(x, keys) / root(x.shape()[1])));
    return (by_block(table(ids) * root(width)) + projected) / std::numbers::sqrt2_v<float>;
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;
};

/// x + norm(projection(gelu_tanh(gate(x)) * input)): how a block takes its per-layer input.
template <class T, class D>
struct per_layer_gate {
  linear<T, D> gate;        ///< [width, hidden]
  linear<T, D> projection;  ///< [hidden, width]
  rms_norm<T, D> norm;

  /// `x` is [tokens, hidden], and `input` is [tokens, width].
  tensor<T, D> operator()(const tensor<T, D>& x, const tensor<T, D>& input,
                          const tensor<std::int64_t, D>& keys = {}) const {
    return x + norm(projection(gelu_tanh(gate(x, keys)) * input, keys));
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;
};

}  // namespace berth
