// The options of a decoder's losses.
#pragma once

#include <berth/models/token_batch.hpp>
#include <berth/quant/loss.hpp>

#include <cmath>

namespace berth::detail {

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

}  // namespace berth::detail
