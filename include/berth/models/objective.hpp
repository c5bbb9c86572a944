// A decoder's head, and the losses that end its pipeline.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/quant/loss.hpp>

#include <cmath>

namespace berth {

/// The LM head that an objective gets. It is not a `weight`, so that no loss can forget the
/// softcap.
template <class T, class D>
struct output_head {
  weight<T, D> matrix;  ///< [vocabulary, hidden]
  float softcap = 0;    ///< unless it is 0, a logit z becomes softcap * tanh(z / softcap)
};

namespace detail {

template <class T, class D>
struct head_rule<output_head<T, D>, T, D> {
  static head_source of(const output_head<T, D>& head) {
    return head_from(access::of(head.matrix), dtype_of<T>);
  }
};

template <class D>
loss_options<D> options_for(const token_batch<D>& batch) {
  loss_options<D> options{.counted_rows = batch.counted};
  if (batch.n_items.has_value()) options.n_items = batch.n_items;
  if (batch.loss_scale.has_value()) options.loss_scale = batch.loss_scale;
  return options;
}

/// The loss scales before it caps, and s * c * tanh(z / c) = (s * c) * tanh(s * z / (s * c)).
template <class D>
loss_options<D> capped(loss_options<D> options, float softcap) {
  if (softcap == 0) return options;
  require(options.softcap == 0, "output_head: the model caps its logits at ", softcap,
          " already, so give no softcap; to use another, pass head.matrix");
  options.softcap = softcap * std::abs(options.logit_scale);
  return options;
}

}  // namespace detail

/// `linear_cross_entropy` with the head's softcap. `logit_scale` applies to the capped logits, as a
/// temperature does.
template <Floating T, Index L, Device D>
tensor<float, D> linear_cross_entropy(const tensor<T, D>& hidden, const output_head<T, D>& head,
                                      const tensor<L, D>& labels,
                                      const loss_options<D>& options = {}) {
  return linear_cross_entropy(hidden, head.matrix, labels, detail::capped(options, head.softcap));
}

/// `token_log_probs` likewise.
template <Floating T, Index L, Device D>
tensor<float, D> token_log_probs(const tensor<T, D>& hidden, const output_head<T, D>& head,
                                 const tensor<L, D>& labels, const loss_options<D>& options = {}) {
  return token_log_probs(hidden, head.matrix, labels, detail::capped(options, head.softcap));
}

/// The usual objective: the cross-entropy of each next token. It may be scaled, added to another,
/// or only read. A trained head's gradient then waits in a buffer of its own until `backward`; a
/// model's pipeline that ends with this very objective needs none.
struct next_token_loss {
  template <class T, class D>
  tensor<float, D> operator()(const tensor<T, D>& hidden, const output_head<T, D>& head,
                              const token_batch<D>& batch) const {
    return linear_cross_entropy(hidden, head, batch.targets, detail::options_for(batch));
  }
};

}  // namespace berth
