// The linear layer, with a plain or quantized weight and an optional LoRA adapter.
#pragma once

#include <berth/nn/detail/layer_data.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/weight.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include <cmath>

namespace berth {

/// Adds `scale * b * a * dropout(x)` to a layer's result. It is kept in float whatever the layer's
/// type.
template <class D>
struct lora {
  tensor<float, D> a;  ///< [rank, in]
  tensor<float, D> b;  ///< [out, rank]
  float scale = 1;
  float dropout = 0;
  std::uint64_t seed = 0;  ///< tells this layer's dropout masks from others'

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(BERTH_LISTED_MEMBER(lora, a), BERTH_LISTED_MEMBER(lora, b),
                                     BERTH_LISTED_MEMBER(lora, scale),
                                     BERTH_LISTED_MEMBER(lora, dropout),
                                     BERTH_LISTED_MEMBER(lora, seed));
    }
  };
};

/// While one exists, this thread's linear layers leave their adapters out.
class [[nodiscard]] without_adapters {
 public:
  [[nodiscard]] without_adapters() : off_(detail::pass_context::current().adapters, false) {}

 private:
  detail::scoped_value<bool> off_;
};

/// What a layer may ask of the forward pass that it runs in.
struct pass_info {
  bool trains;      ///< a graph is recorded, now or when this part is recomputed
  bool decodes;     ///< under `decoding`
  bool adapters;    ///< not under `without_adapters`
  bool last_stage;  ///< of a pipeline
};

/// The pass that this thread is queueing.
inline pass_info this_pass() {
  const detail::pass_context& pass = detail::pass_context::current();
  return {detail::recording() || pass.run == detail::checkpoint_run::first,
          pass.decoding != nullptr, pass.adapters, pass.last_stage};
}

/// x W' + bias, and the adapter's term if there is one.
template <class T, class D>
struct linear {
  BOOST_HANA_DEFINE_STRUCT(linear, (berth::weight<T, D>, weight),  ///< [out, in]
                           (tensor<T, D>, bias),                   ///< [out], or without a value
                           (std::optional<lora<D>>, adapter));

  /// [..., in] to [..., out]. The adapter drops out only if `keys` are given, one for each row of
  /// `x`: a row's mask depends on its key, and so not on how a batch is split.
  tensor<T, D> operator()(const tensor<T, D>& x, const tensor<std::int64_t, D>& keys = {}) const {
    using detail::access;
    return access::make<T, D>(linear_variable(access::of(x), erased(), access::raw(keys).value));
  }

  /// The layer applied to `swiglu(gate, up)`. That product is not kept for the backward pass, which
  /// computes it again along with its gradient.
  tensor<T, D> gated(const tensor<T, D>& gate, const tensor<T, D>& up,
                     const tensor<std::int64_t, D>& keys = {}) const {
    using detail::access;
    return access::make<T, D>(
        gated_linear_variable(access::of(gate), access::of(up), erased(), access::raw(keys).value));
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;
  template <class... X, class Fix = detail::advice<X..., D>>
  void gated(const X&...) const = delete;

 private:
  friend struct detail::access;

  detail::linear_data erased() const {
    using detail::access;
    return {access::of(weight), access::raw(bias), detail::erase_adapter(adapter)};
  }
};

/// A trainable layer with a bias, initialised as PyTorch's is.
template <Floating T, Device D>
linear<T, D> make_linear(std::int64_t in, std::int64_t out, std::uint64_t seed) {
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  return {trainable(random_uniform<T, D>({out, in}, seed, -bound, bound)),
          trainable(random_uniform<T, D>({out}, ~seed, -bound, bound)),
          {}};
}

/// A trainable adapter for an [out, in] weight, initialised as PEFT's is: it starts as no change.
template <Device D>
lora<D> make_lora(const shape& weight, std::int64_t rank, float scale, std::uint64_t seed,
                  float dropout = 0) {
  detail::require(weight.rank() >= 2, "make_lora: the weight has shape ", weight,
                  ", not [out, in]");
  detail::require(rank >= 1, "make_lora: the rank is ", rank, ", not at least 1");
  const float bound = 1 / std::sqrt(static_cast<float>(weight[1]));
  return {trainable(random_uniform<float, D>({rank, weight[1]}, seed, -bound, bound)),
          trainable(zeros<float, D>({weight[0], rank})), scale, dropout, seed};
}

template <class T, class D>
struct detail::tensor_members<linear<T, D>> {
  template <class Visit>
  static void each(const linear<T, D>& layer, Visit visit) {
    if (!layer.weight.is_quantized()) visit("weight", access::raw(layer.weight.plain()));
    visit("bias", access::raw(layer.bias));
    if (!layer.adapter) return;
    visit("adapter.a", access::raw(layer.adapter->a));
    visit("adapter.b", access::raw(layer.adapter->b));
  }
};

namespace detail {

/// One node each, so that every GEMM adds into the same output. `keys` are dropout's, if any.
BERTH_LAZY variable linear_variable(const variable& input, const linear_data& data,
                                    const array& keys);
BERTH_LAZY variable gated_linear_variable(const variable& gate, const variable& up,
                                          const linear_data& data, const array& keys);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/linear.inl>
#endif
