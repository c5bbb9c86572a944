// Cross-entropy of materialized logits.
#pragma once

#include <berth/loss/detail/settings.hpp>
#include <berth/loss/options.hpp>

namespace berth {

/// The cross-entropy of `logits` [..., vocabulary] against `labels` [...]: a scalar, or one value a
/// token. If no label counts, the loss and its gradient are 0. Logits that are moved in and have no
/// other owner are overwritten with their gradient, so the loss takes no memory of its own.
/// Does not wait: a label outside the vocabulary makes the loss NaN, and throws at the next
/// synchronization.
template <Floating T, Index L, Device D>
tensor<float, D> cross_entropy(tensor<T, D> logits, const tensor<L, D>& labels,
                               const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(cross_entropy_variable(
      access::take(std::move(logits)), access::of(labels).value, {"cross_entropy", options}));
}

/// The same without a graph: writes the loss and its gradients into `buffers`.
template <Floating T, Index L, Device D>
void cross_entropy_into(const tensor<T, D>& logits, const tensor<L, D>& labels,
                        const loss_buffers<T, D>& buffers, const loss_options<D>& options = {}) {
  using detail::access;
  cross_entropy_buffers(access::of(logits).value, access::of(labels).value, buffers.loss.data,
                        detail::gradients_in(buffers), {"cross_entropy_into", options});
}

// A braced list deduces no type, so each deleted overload has defaults for those parameters.
template <class Z, class Y, class Options = loss_options<detail::device_of<Z>>,
          class Fix = detail::loss_advice<Z, Y, Options>>
void cross_entropy(const Z&, const Y&, const Options& = {}) = delete;

template <class Z, class Y,
          class Buffers = loss_buffers<typename Z::value_type, detail::device_of<Z>>,
          class Options = loss_options<detail::device_of<Z>>,
          class Fix = detail::loss_advice<Z, Y, Buffers, Options>>
void cross_entropy_into(const Z&, const Y&, const Buffers&, const Options& = {}) = delete;

namespace detail {

BERTH_LAZY variable cross_entropy_variable(variable logits, const array& labels,
                                           const loss_settings& settings);

BERTH_LAZY void cross_entropy_buffers(const array& logits, const array& labels, const array& loss,
                                      const loss_gradients& buffers, const loss_settings& settings);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/loss/detail/cross_entropy.inl>
#endif
