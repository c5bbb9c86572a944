// Fused linear cross-entropy: the LM head and the loss, without materializing the logits.
#pragma once

#include <berth/loss/detail/settings.hpp>
#include <berth/loss/options.hpp>

namespace berth {

/// `cross_entropy` of the logits `hidden` [..., H] times the transpose of `weight` [vocabulary, H],
/// computed a chunk at a time in a workspace that does not grow with the rows. Does not wait.
template <Floating T, Index L, Device D>
tensor<float, D> linear_cross_entropy(const tensor<T, D>& hidden, const tensor<T, D>& weight,
                                      const tensor<L, D>& labels,
                                      const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(fused_loss(access::of(hidden), access::of(weight),
                                           access::of(labels).value,
                                           {"linear_cross_entropy", options}));
}

/// The same without a graph: writes the loss and its gradients into `buffers`.
template <Floating T, Index L, Device D>
void linear_cross_entropy_into(const tensor<T, D>& hidden, const tensor<T, D>& weight,
                               const tensor<L, D>& labels, const loss_buffers<T, D>& buffers,
                               const loss_options<D>& options = {}) {
  using detail::access;
  fused_loss_buffers(access::of(hidden).value, access::of(weight), access::of(labels).value,
                     buffers.loss.data, detail::gradients_in(buffers),
                     {"linear_cross_entropy_into", options});
}

/// Each label's log-probability under the head, and 0 where it is ignored: differentiable, in the
/// same workspace. `logit_scale` is 1 / temperature. Options that weigh or reduce a loss are
/// refused.
template <Floating T, Index L, Device D>
tensor<float, D> token_log_probs(const tensor<T, D>& hidden, const tensor<T, D>& weight,
                                 const tensor<L, D>& labels, const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(log_probabilities(access::of(hidden), access::of(weight),
                                                  access::of(labels).value,
                                                  {"token_log_probs", options}));
}

template <class X, class W, class Y, class Options = loss_options<detail::device_of<X>>,
          class Fix = detail::head_loss_advice<X, W, Y, Options>>
void linear_cross_entropy(const X&, const W&, const Y&, const Options& = {}) = delete;

template <class X, class W, class Y,
          class Buffers = loss_buffers<typename X::value_type, detail::device_of<X>>,
          class Options = loss_options<detail::device_of<X>>,
          class Fix = detail::head_loss_advice<X, W, Y, Buffers, Options>>
void linear_cross_entropy_into(const X&, const W&, const Y&, const Buffers&,
                               const Options& = {}) = delete;

template <class X, class W, class Y, class Options = loss_options<detail::device_of<X>>,
          class Fix = detail::head_loss_advice<X, W, Y, Options>>
void token_log_probs(const X&, const W&, const Y&, const Options& = {}) = delete;

namespace detail {

BERTH_LAZY variable fused_loss(const variable& hidden, const head_source& head, const array& labels,
                               const loss_settings& settings);

BERTH_LAZY void fused_loss_buffers(const array& hidden, const head_source& head,
                                   const array& labels, const array& loss,
                                   const loss_gradients& buffers, const loss_settings& settings);

BERTH_LAZY variable log_probabilities(const variable& hidden, const head_source& head,
                                      const array& labels, loss_settings settings);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/loss/detail/linear_cross_entropy.inl>
#endif
