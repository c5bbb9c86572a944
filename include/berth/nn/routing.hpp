// A router's choice of experts, and how evenly it chooses.
#pragma once

#include <berth/nn/detail/layer_data.hpp>

#include <boost/hana/define_struct.hpp>

namespace berth {

/// Where each token goes. The weights and the probabilities have a gradient.
template <class D>
struct routing {
  BOOST_HANA_DEFINE_STRUCT(routing, (tensor<std::int32_t, D>, chosen),  ///< [tokens, active]
                           (tensor<float, D>, weights),                 ///< of the chosen
                           (tensor<float, D>, probabilities));          ///< [tokens, experts]
};

/// A softmax over [tokens, experts] in float, and each token's `active` likeliest experts, the very
/// likeliest first. The lower index wins a tie. With `renormalize` a token's weights add up to 1.
template <Floating T, Device D>
routing<D> route(const tensor<T, D>& logits, std::int64_t active, bool renormalize = false) {
  using detail::access;
  const auto found = route_variable(access::of(logits), active, renormalize);
  return {access::make<std::int32_t, D>(found.chosen), access::make<float, D>(found.weights),
          access::make<float, D>(found.probabilities)};
}

/// The load-balancing loss of a sequence is experts * sum(f * p), where f is the share of its
/// tokens that chose an expert, and p that expert's mean probability. This is the mean over the
/// tokens of their sequences' losses. Without `lengths` all tokens are one sequence.
template <Device D>
tensor<float, D> balance_loss(const routing<D>& routes,
                              const std::vector<std::int64_t>& lengths = {}) {
  using namespace detail;
  const array& chosen = access::of(routes.chosen).value;
  const i64 tokens = chosen.rank() > 0 ? chosen.extents[0] : 0;
  return access::make<float, D>(balance_of(access::of(routes.probabilities), chosen, lengths,
                                           1 / static_cast<float>(larger<i64>(tokens, 1)))
                                    .loss);
}

/// What a `router_watch` has seen.
struct router_report {
  std::vector<std::vector<std::int64_t>> tokens{};  ///< of each layer's experts
  double loss = 0;                                  ///< the mean `balance_loss` of the layers
  /// With all tokens and layers as one sequence, which is how transformers has it. 0 if the layers
  /// differ in their number of experts.
  double pooled_loss = 0;
};

/// Scoped collector of router statistics, from each `experts_mixer` that this thread runs in a
/// training pass, on any device.
class router_watch {
 public:
  /// The backward passes also take the gradient of `loss_weight` times the sum, over layers and
  /// sequences, of a sequence's auxiliary loss times its length, times the batch's `loss_scale`.
  [[nodiscard]] explicit router_watch(float loss_weight = 0) { tally_->loss_weight = loss_weight; }

  /// Layers come in the order in which their routers' weights were made. `sum` may add up each list
  /// of numbers over several ranks, which must call this together. Waits.
  BERTH_LAZY router_report report(const std::function<void(std::vector<float>&)>& sum = {}) const;

 private:
  std::shared_ptr<detail::router_tally> tally_ = std::make_shared<detail::router_tally>();
  detail::scoped_value<detail::router_tally*> scope_{detail::pass_context::current().routers,
                                                     tally_.get()};
};

namespace detail {

BERTH_LAZY routing_data route_variable(const variable& logits, i64 active, bool renormalize);

struct balance_data {
  variable loss;  ///< the sum of each sequence's loss times its length, times the `factor`
  array sums;     ///< [figures, experts], as `balance_kernel` has them
};

BERTH_LAZY balance_data balance_of(const variable& routed, const array& choices,
                                   const std::vector<i64>& lengths, float factor);

/// Reports this router to any `router_watch`. Returns `y`, whose backward pass then also starts
/// that of the auxiliary loss, if the watch has a weight for it. The `loss_scale` is optional.
BERTH_LAZY variable with_router_loss(variable y, const routing_data& routes,
                                     const weight_data& router, const std::vector<i64>& lengths,
                                     const array& loss_scale);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/routing.inl>
#endif
