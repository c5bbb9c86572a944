// Mixtures of experts. No token is dropped, nothing waits for the host, and two runs give the same
// bits.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/nn/routing.hpp>
#include <berth/nn/sublayer.hpp>

namespace berth {

/// What an expert has between its projections:
/// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
struct expert_gate {
  gate_activation activation = gate_activation::silu;
  float alpha = 1;  ///< silu(x) is x * sigmoid(alpha * x)
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  bool interleaved = false;  ///< a stack with both has the gates in its even outputs, not first

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(
          BERTH_LISTED_MEMBER(expert_gate, activation), BERTH_LISTED_MEMBER(expert_gate, alpha),
          BERTH_LISTED_MEMBER(expert_gate, limit), BERTH_LISTED_MEMBER(expert_gate, up_offset),
          BERTH_LISTED_MEMBER(expert_gate, interleaved));
    }
  };
};

namespace detail {

struct experts_data {
  weight_data gate, up, down;
  adapter_data gate_up_adapter{}, down_adapter{};
  std::size_t scratch_bytes = 0;
  variable gate_up_bias{}, down_bias{};
  expert_gate gating{};
  bool inputs_first = false;

  bool fused() const { return !up.packed && !up.plain; }
};

struct mixture_data {
  linear_data router;
  experts_data experts;
  i64 active;
  bool renormalize;
};

}  // namespace detail

/// Expert e computes down[e](gating(gate[e](x), up[e](x))), by default with SwiGLU. Each weight is
/// a plain tensor, or comes from `stack_weights`.
///
/// An adapter is that of one linear layer whose rank is the experts' number times their rank, as in
/// peft. That of `gate` and `up` has the outputs of both.
template <class T, class D>
struct experts {
  weight<T, D> gate;  ///< [experts, width, hidden]
  weight<T, D> up;    ///< the same; without a value, `gate` has the outputs of both
  weight<T, D> down;  ///< [experts, hidden, width]
  std::optional<lora<D>> gate_up_adapter{}, down_adapter{};
  std::optional<std::size_t> scratch_bytes{};  ///< for dequantizing
  tensor<T, D> gate_up_bias{}, down_bias{};    ///< optional: [experts, outputs]
  expert_gate gating{};
  bool inputs_first = false;  ///< plain stacks are [experts, in, out]; quantized ones never are

  struct hana_accessors_impl {
    static constexpr auto apply() {
      return boost::hana::make_tuple(
          BERTH_LISTED_MEMBER(experts, gate), BERTH_LISTED_MEMBER(experts, up),
          BERTH_LISTED_MEMBER(experts, down), BERTH_LISTED_MEMBER(experts, gate_up_adapter),
          BERTH_LISTED_MEMBER(experts, down_adapter), BERTH_LISTED_MEMBER(experts, scratch_bytes),
          BERTH_LISTED_MEMBER(experts, gate_up_bias), BERTH_LISTED_MEMBER(experts, down_bias),
          BERTH_LISTED_MEMBER(experts, gating), BERTH_LISTED_MEMBER(experts, inputs_first));
    }
  };

  std::int64_t size() const { return gate.has_value() ? gate.shape()[0] : 0; }

  /// [tokens, hidden] to each token's weighted sum of the results of its `chosen` experts. One that
  /// does not exist is reported at the next wait.
  tensor<T, D> operator()(const tensor<T, D>& x, const tensor<std::int32_t, D>& chosen,
                          const tensor<float, D>& weights) const {
    using detail::access;
    const detail::routing_data routes{access::of(chosen).value, access::of(weights), {}};
    return access::make<T, D>(experts_variable(access::of(x), routes, erased(), 0, size()));
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;

 private:
  friend struct detail::access;

  detail::experts_data erased() const {
    using namespace detail;
    return {access::of(gate),
            up.has_value() ? access::of(up) : weight_data{},
            access::of(down),
            erase_adapter(gate_up_adapter),
            erase_adapter(down_adapter),
            scratch_bytes.value_or(0),
            access::raw(gate_up_bias),
            access::raw(down_bias),
            gating,
            inputs_first};
  }
};

/// Reads NAME.N.gate_proj.weight, and those of up_proj and down_proj, for `count` experts from
/// `first` on, one tensor at a time. They stay quantized as with `load_weight`.
template <Floating T, Device D>
experts<T, D> load_experts(const checkpoint& source, const std::string& name, std::int64_t count,
                           std::int64_t first = 0) {
  using namespace detail;
  const auto stack = [&](const char* matrix) {
    const auto name_of = [&](i64 i) { return expert_tensor(name, first + i, matrix); };
    return access::typed<weight<T, D>>(stacked_weights(
        count, [&](i64 i) { return access::of(source.load_weight<T, D>(name_of(i))); }, name_of));
  };
  if (count == 0) return {};
  return {stack("gate_proj"), stack("up_proj"), stack("down_proj")};
}

/// What a `mixture_of_experts` gives.
template <class T, class D>
struct mixture_result {
  tensor<T, D> output;
  tensor<float, D> balance_loss;  ///< add a small share of it to your loss
  berth::routing<D> routing;
};

/// A router and its experts.
template <class T, class D>
struct mixture_of_experts {
  BOOST_HANA_DEFINE_STRUCT(mixture_of_experts, (linear<T, D>, router),  ///< [experts, hidden]
                           (berth::experts<T, D>, experts),
                           (std::int64_t, active),  ///< experts for each token
                           (bool, renormalize));

  /// `x` is [tokens, hidden], and `lengths` are as for `balance_loss`.
  mixture_result<T, D> operator()(const tensor<T, D>& x,
                                  const std::vector<std::int64_t>& lengths = {}) const {
    using detail::access;
    const auto found = routes_of(access::of(x), erased());
    const routing<D> routes{access::make<std::int32_t, D>(found.chosen),
                            access::make<float, D>(found.weights),
                            access::make<float, D>(found.probabilities)};
    return {experts(x, routes.chosen, routes.weights), balance_loss(routes, lengths), routes};
  }

  template <class X, class Fix = detail::advice<X, D>>
  void operator()(const X&, const std::vector<std::int64_t>& = {}) const = delete;

 private:
  friend struct detail::access;

  detail::mixture_data erased() const {
    return {detail::access::of(router), detail::access::of(experts), active, renormalize};
  }
};

/// A mixture of experts as the mixer of a `residual_sublayer`, which then needs neither inputs nor
/// an output. Its auxiliary loss goes to a `router_watch`.
template <class T, class D>
struct experts_mixer {
  mixture_of_experts<T, D> mixture;

  /// For use within a mixer of your own, such as beside a shared expert: [tokens, hidden] to the
  /// same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    using detail::access;
    return access::make<T, D>(mixture_variable(access::of(x), access::of(mixture), context.lengths,
                                               access::raw(context.loss_scale).value));
  }

  template <class... X, class Fix = detail::advice<X..., experts_mixer>>
  void operator()(const X&...) const = delete;
};

/// For a family that routes by itself: reports `routes` to any `router_watch`, as those of the
/// layer with that `router`. Returns `y`, whose backward pass then also starts that of the
/// auxiliary loss.
template <Floating T, Device D>
tensor<T, D> report_routing(const tensor<T, D>& y, const routing<D>& routes,
                            const linear<T, D>& router, const sequence_context<D>& context) {
  using detail::access;
  const detail::routing_data own{access::of(routes.chosen).value, access::of(routes.weights),
                                 access::of(routes.probabilities)};
  return access::make<T, D>(with_router_loss(access::of(y), own, access::of(router.weight),
                                             context.lengths,
                                             access::raw(context.loss_scale).value));
}

template <class Y, class Routes, class Router, class Context,
          class Fix = detail::advice<Y, Routes, Router, Context>>
void report_routing(const Y&, const Routes&, const Router&, const Context&) = delete;

/// x + mixture(norm(x)): a `residual_sublayer` around an `experts_mixer`.
template <class T, class D>
struct experts_sublayer {
  rms_norm<T, D> norm;
  mixture_of_experts<T, D> mixture;

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
    return detail::access::make<T, D>(
        apply_sublayer(x, detail::sublayer_data{detail::erase_norm(norm, 0)},
                       experts_mixer<T, D>{mixture}, context));
  }

  template <class... X, class Fix = detail::advice<X..., experts_sublayer>>
  void operator()(const X&...) const = delete;
};

namespace detail {

/// The share of the result that these experts give. They are those from `first` on among `all`.
BERTH_LAZY variable experts_variable(const variable& x, const routing_data& routes,
                                     const experts_data& layers, i64 first, i64 all);

BERTH_LAZY routing_data routes_of(const variable& x, const mixture_data& layer);

/// `residual` is optional, and is added to the result. See `final_gemm` for `only_graph`.
BERTH_LAZY variable mixture_variable(const variable& x, const mixture_data& layer,
                                     const std::vector<i64>& lengths, const array& loss_scale,
                                     const variable& residual = {}, bool only_graph = false);

BERTH_LAZY variable experts_sublayer_variable(const variable& x, const sublayer_data& layers,
                                              const mixture_data& mixture,
                                              const std::vector<i64>& lengths,
                                              const array& loss_scale);

template <class T, class D, class Context>
variable apply_sublayer(const tensor<T, D>& x, const sublayer_data& layers,
                        const experts_mixer<T, D>& mixer, const Context& context) {
  return experts_sublayer_variable(access::of(x), layers, access::of(mixer.mixture),
                                   context.lengths, access::raw(context.loss_scale).value);
}

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/experts.inl>
#endif
