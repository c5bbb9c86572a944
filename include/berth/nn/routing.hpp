// A router's choice of experts, and how evenly it chooses.
#pragma once

#include <berth/nn/detail/expert_data.hpp>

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
  const detail::routing_data found =
      detail::route_variable(access::of(logits), active, renormalize);
  return {access::make<std::int32_t, D>(found.chosen), access::make<float, D>(found.weights),
          access::make<float, D>(found.probabilities)};
}

/// The auxiliary loss of a row is experts * sum(f * p), where f is the share of its tokens that
/// chose an expert, and p that expert's mean probability. This is the mean over the tokens of their
/// rows' losses. Without `lengths` all tokens are one row.
template <Device D>
tensor<float, D> balance_loss(const routing<D>& routes,
                              const std::vector<std::int64_t>& lengths = {}) {
  using namespace detail;
  const routing_data data{access::of(routes.chosen).value, {}, access::of(routes.probabilities)};
  const i64 tokens = data.chosen.rank() > 0 ? data.chosen.extents[0] : 0;
  return access::make<float, D>(
      balance_of(data, lengths, 1 / static_cast<float>(larger<i64>(tokens, 1))).loss);
}

/// What a `router_watch` has seen.
struct router_report {
  std::vector<std::vector<std::int64_t>> tokens{};  ///< of each layer's experts
  double loss = 0;                                  ///< the mean `balance_loss` of the layers
  /// With all rows and layers as one row, which is how transformers has it. 0 if the layers differ
  /// in their number of experts.
  double pooled_loss = 0;
};

/// While one exists, it hears of each `experts_sublayer` that this thread runs for a backward pass,
/// on any device.
class router_watch {
 public:
  /// The backward passes also take the gradient of `loss_weight` times the sum, over layers and
  /// rows, of a row's auxiliary loss times its length. It is scaled by the batch's `loss_scale`.
  [[nodiscard]] explicit router_watch(float loss_weight = 0)
      : tally_(std::make_shared<detail::router_tally>(loss_weight)) {}

  /// Layers come in the order in which their routers' weights were made. `sum` may add up each list
  /// of numbers over several ranks, which must call this together. Waits.
  router_report report(const std::function<void(std::vector<float>&)>& sum = {}) const;

 private:
  std::shared_ptr<detail::router_tally> tally_;
  detail::scoped_value<detail::router_tally*> scope_{detail::pass_context::current().routers,
                                                     tally_.get()};
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/routing.inl>
#endif
