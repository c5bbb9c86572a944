// Vocabulary-parallel losses: the logits or the head are sharded by vocabulary. Only a few numbers
// per row cross between the shards, and nothing waits. The options are those of the plain losses.
#pragma once

#include <berth/parallel/communicator.hpp>
#include <berth/parallel/detail/spread_loss.hpp>
#include <berth/parallel/spread.hpp>
#include <berth/quant/loss.hpp>

namespace berth {

// On the devices of one process.

/// `logits` are sharded along their last axis. Those that have no other owner by then are
/// overwritten with their gradient.
template <Floating T, Index L, Device... D>
partial<float, D...> cross_entropy(const sharded<T, D...>& logits,
                                   const replicated<L, D...>& labels,
                                   const loss_options<device_list<D...>>& options = {}) {
  return detail::spread_loss<D...>("cross_entropy", logits, labels, options).loss();
}

/// `head` is a `sharded` or a `sharded_weight`, sharded along axis 0.
template <Floating T, Index L, Device... D, detail::ShardedHead<T, D...> Head>
partial<float, D...> linear_cross_entropy(const replicated<T, D...>& hidden, const Head& head,
                                          const replicated<L, D...>& labels,
                                          const loss_options<device_list<D...>>& options = {}) {
  return detail::spread_loss<D...>("linear_cross_entropy", hidden, sharded_weight<T, D...>(head),
                                   labels, options)
      .loss();
}

template <Floating T, Index L, Device... D, detail::ShardedHead<T, D...> Head>
partial<float, D...> token_log_probs(const replicated<T, D...>& hidden, const Head& head,
                                     const replicated<L, D...>& labels,
                                     const loss_options<device_list<D...>>& options = {}) {
  return detail::spread_loss<D...>("token_log_probs", hidden, sharded_weight<T, D...>(head), labels,
                                   options)
      .log_probs();
}

/// As `loss_buffers`. `Input` is sharded for logits, and a partial sum for hidden states.
template <class Input, class... D>
struct spread_loss_buffers {
  partial<float, D...> loss{};
  Input d_input{};
  sharded<float, D...> d_weight{}, d_bias{};
  replicated<float, D...> upstream{};
  bool accumulate = false;
};

template <Floating T, Index L, Device... D>
void cross_entropy_into(const sharded<T, D...>& logits, const replicated<L, D...>& labels,
                        const spread_loss_buffers<sharded<T, D...>, D...>& buffers,
                        const loss_options<device_list<D...>>& options = {}) {
  detail::spread_loss<D...>("cross_entropy_into", logits, labels, options).write(buffers);
}

template <Floating T, Index L, Device... D, detail::ShardedHead<T, D...> Head>
void linear_cross_entropy_into(const replicated<T, D...>& hidden, const Head& head,
                               const replicated<L, D...>& labels,
                               const spread_loss_buffers<partial<T, D...>, D...>& buffers,
                               const loss_options<device_list<D...>>& options = {}) {
  detail::spread_loss<D...>("linear_cross_entropy_into", hidden, sharded_weight<T, D...>(head),
                            labels, options)
      .write(buffers);
}

// Over ranks. Each gives its own shard of the logits, the head and the bias, and the same other
// arguments. Each gets the whole loss, and its own shard's gradients of that one loss.

/// A vocabulary sharded over ranks, in rank order. Their GPUs are of one model.
template <class D>
struct vocabulary_shards {
  communicator<D> ranks;
  std::vector<std::int64_t> sizes{};  ///< of every rank's shard; may be left out if they are equal
  /// Whether the gradient of the hidden states is summed over the ranks. Otherwise each gets its
  /// term.
  bool sum_d_hidden = true;
};

template <Floating T, Index L, Device D>
tensor<float, D> cross_entropy(const vocabulary_shards<D>& split, const tensor<T, D>& logits,
                               const tensor<L, D>& labels, const loss_options<D>& options = {}) {
  return detail::run_over_ranks(split, detail::own_shard("cross_entropy", logits, labels, options));
}

template <Floating T, Index L, Device D, detail::AnyHeadFor<T, D> Head>
tensor<float, D> linear_cross_entropy(const vocabulary_shards<D>& split, const tensor<T, D>& hidden,
                                      const Head& head, const tensor<L, D>& labels,
                                      const loss_options<D>& options = {}) {
  return detail::run_over_ranks(
      split, detail::own_shard("linear_cross_entropy", hidden, labels, options, head));
}

template <Floating T, Index L, Device D, detail::AnyHeadFor<T, D> Head>
tensor<float, D> token_log_probs(const vocabulary_shards<D>& split, const tensor<T, D>& hidden,
                                 const Head& head, const tensor<L, D>& labels,
                                 const loss_options<D>& options = {}) {
  return detail::run_over_ranks(split,
                                detail::own_shard("token_log_probs", hidden, labels, options, head),
                                /*log_probs=*/true);
}

template <Floating T, Index L, Device D>
void cross_entropy_into(const vocabulary_shards<D>& split, const tensor<T, D>& logits,
                        const tensor<L, D>& labels, const loss_buffers<T, D>& buffers,
                        const loss_options<D>& options = {}) {
  detail::write_over_ranks(split, detail::own_shard("cross_entropy_into", logits, labels, options),
                           buffers);
}

template <Floating T, Index L, Device D, detail::AnyHeadFor<T, D> Head>
void linear_cross_entropy_into(const vocabulary_shards<D>& split, const tensor<T, D>& hidden,
                               const Head& head, const tensor<L, D>& labels,
                               const loss_buffers<T, D>& buffers,
                               const loss_options<D>& options = {}) {
  detail::write_over_ranks(
      split, detail::own_shard("linear_cross_entropy_into", hidden, labels, options, head),
      buffers);
}

template <class D, class Z, class Y, class Fix = detail::loss_advice<Z, Y, D>>
void cross_entropy(const vocabulary_shards<D>&, const Z&, const Y&,
                   const loss_options<D>& = {}) = delete;
template <class D, class X, class W, class Y, class Fix = detail::head_loss_advice<X, W, Y, D>>
void linear_cross_entropy(const vocabulary_shards<D>&, const X&, const W&, const Y&,
                          const loss_options<D>& = {}) = delete;
template <class D, class X, class W, class Y, class Fix = detail::head_loss_advice<X, W, Y, D>>
void token_log_probs(const vocabulary_shards<D>&, const X&, const W&, const Y&,
                     const loss_options<D>& = {}) = delete;
template <class D, class Z, class Y, class Fix = detail::loss_advice<Z, Y, D>>
void cross_entropy_into(const vocabulary_shards<D>&, const Z&, const Y&,
                        const loss_buffers<typename Z::value_type, D>&,
                        const loss_options<D>& = {}) = delete;
template <class D, class X, class W, class Y, class Fix = detail::head_loss_advice<X, W, Y, D>>
void linear_cross_entropy_into(const vocabulary_shards<D>&, const X&, const W&, const Y&,
                               const loss_buffers<typename X::value_type, D>&,
                               const loss_options<D>& = {}) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/split_loss.inl>
#endif
