// The fused losses with a head that may be quantized. The head is dequantized for each pass over
// it, and not kept in between.
#pragma once

#include <berth/loss/detail/settings.hpp>
#include <berth/loss/linear_divergence.hpp>
#include <berth/quant/weight.hpp>

namespace berth {

/// `linear_cross_entropy` with a `weight` or a `quantized` as the head.
template <Floating T, Index L, Device D, detail::HeadFor<T, D> Head>
tensor<float, D> linear_cross_entropy(const tensor<T, D>& hidden, const Head& head,
                                      const tensor<L, D>& labels,
                                      const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(
      detail::fused_loss(access::of(hidden), head_from(access::of(head), dtype_of<T>),
                         access::of(labels).value, {"linear_cross_entropy", options}));
}

/// `linear_cross_entropy_into` with a `weight` or a `quantized` as the head.
template <Floating T, Index L, Device D, detail::HeadFor<T, D> Head>
void linear_cross_entropy_into(const tensor<T, D>& hidden, const Head& head,
                               const tensor<L, D>& labels, const loss_buffers<T, D>& buffers,
                               const loss_options<D>& options = {}) {
  using detail::access;
  detail::fused_loss_buffers(access::of(hidden).value, head_from(access::of(head), dtype_of<T>),
                             access::of(labels).value, buffers.loss.data,
                             detail::gradients_in(buffers), {"linear_cross_entropy_into", options});
}

/// `token_log_probs` with a `weight` or a `quantized` as the head.
template <Floating T, Index L, Device D, detail::HeadFor<T, D> Head>
tensor<float, D> token_log_probs(const tensor<T, D>& hidden, const Head& head,
                                 const tensor<L, D>& labels, const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(
      detail::log_probabilities(access::of(hidden), head_from(access::of(head), dtype_of<T>),
                                access::of(labels).value, {"token_log_probs", options}));
}

namespace detail {

BERTH_LAZY head_source head_from(const shared_quantized& q, dtype type);

BERTH_LAZY head_source head_from(const weight_data& w, dtype type);

template <class Head, class T, class D>
  requires HeadFor<Head, T, D>
struct head_rule<Head, T, D> {
  static head_source of(const Head& head) { return head_from(access::of(head), dtype_of<T>); }
};

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/quant/detail/loss.inl>
#endif
