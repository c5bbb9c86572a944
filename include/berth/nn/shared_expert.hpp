// A mixture of experts beside one expert that every token passes.
#pragma once

#include <berth/nn/experts.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

/// routed(x) + sigmoid(scale(x)) * down(silu(gate(x)) * up(x)). As the mixer of a
/// `residual_sublayer`, it needs neither inputs nor an output.
template <class T, class D>
struct shared_expert_mixer {
  experts_mixer<T, D> routed;
  linear<T, D> gate, up, down;
  linear<T, D> scale{};  ///< [1, hidden]; without a weight, the shared expert is not scaled

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    const auto& keys = context.dropout_keys;
    tensor<T, D> shared = down.gated(gate(x, keys), up(x, keys), keys);
    if (scale.weight.has_value()) shared = shared * sigmoid(scale(x, keys));
    return routed(x, context) + shared;
  }

  template <class X, class Context, class Fix = detail::advice<X, Context, shared_expert_mixer>>
    requires(!std::derived_from<Context, sequence_context<D>> || !std::same_as<X, tensor<T, D>>)
  void operator()(const X&, const Context&) const = delete;
};

}  // namespace berth
