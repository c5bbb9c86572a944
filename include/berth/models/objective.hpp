// A decoder's head, and the losses that end its pipeline.
#pragma once

#include <berth/models/detail/next_token.hpp>

namespace berth {

/// What an objective gets as the head. It is no `weight`, so that no loss can forget the softcap.
template <class T, class D>
struct output_head {
  weight<T, D> matrix;  ///< [vocabulary, hidden]
  float softcap = 0;    ///< unless it is 0, a logit z becomes softcap * tanh(z / softcap)
};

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

  template <class T, class D>
  tensor<float, D> operator()(const tensor<T, D>& hidden, const weight<T, D>& head,
                              const token_batch<D>& batch) const {
    return linear_cross_entropy(hidden, head, batch.targets, detail::options_for(batch));
  }
};

}  // namespace berth
