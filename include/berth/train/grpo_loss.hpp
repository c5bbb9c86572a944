// GRPO's objective.
#pragma once

#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

struct grpo_loss_options {
  float epsilon = 0.2F;  ///< how far a token's probability ratio may move from 1 and still gain
  float beta = 0;        ///< the weight of the KL penalty
};

/// The loss of each token, from its log-probabilities by the policy, by the policy that sampled it,
/// and by the reference policy, which needs no value if `beta` is 0. `advantages` is broadcast.
/// The KL term is weighted by the probability ratio, as with TRL's `use_bias_correction_kl`.
template <Device D>
tensor<float, D> grpo_loss(const tensor<float, D>& log_probs, const tensor<float, D>& sampled,
                           const tensor<float, D>& reference, const tensor<float, D>& advantages,
                           const grpo_loss_options& options = {}) {
  const auto ratio = exp(log_probs - sampled);
  const auto gain = minimum(ratio * advantages,
                            clamp(ratio, 1 - options.epsilon, 1 + options.epsilon) * advantages);
  if (options.beta == 0) return -gain;
  const auto gap = reference - log_probs;
  return options.beta * (exp(gap) - gap - 1) * ratio - gain;
}

template <class A, class B, class C, class E, class Fix = detail::advice<A, B, C, E>>
void grpo_loss(const A&, const B&, const C&, const E&, const grpo_loss_options& = {}) = delete;

}  // namespace berth
