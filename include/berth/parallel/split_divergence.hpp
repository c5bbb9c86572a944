// `linear_divergence` with both heads sharded alike by vocabulary. Only a few numbers per row cross
// between the shards, twice, and nothing waits.
#pragma once

#include <berth/parallel/split_loss.hpp>

namespace berth {

// On the devices of one process.

template <Floating T, Floating U, Index L, Device... D, detail::ShardedHead<T, D...> Head,
          detail::ShardedHead<U, D...> TeacherHead>
partial<float, D...> linear_divergence(const replicated<T, D...>& hidden, const Head& head,
                                       const replicated<U, D...>& teacher_hidden,
                                       const TeacherHead& teacher_head,
                                       const replicated<L, D...>& labels,
                                       const divergence_options<device_list<D...>>& options = {}) {
  return detail::spread_loss<D...>("linear_divergence", hidden, sharded_weight<T, D...>(head),
                                   labels, detail::student_options(options, options.softcap))
      .with_teacher(teacher_hidden, sharded_weight<U, D...>(teacher_head), options)
      .loss();
}

template <Floating T, Floating U, Index L, Device... D, detail::ShardedHead<T, D...> Head,
          detail::ShardedHead<U, D...> TeacherHead>
void linear_divergence_into(const replicated<T, D...>& hidden, const Head& head,
                            const replicated<U, D...>& teacher_hidden,
                            const TeacherHead& teacher_head, const replicated<L, D...>& labels,
                            const spread_loss_buffers<partial<T, D...>, D...>& buffers,
                            const divergence_options<device_list<D...>>& options = {}) {
  detail::spread_loss<D...>("linear_divergence_into", hidden, sharded_weight<T, D...>(head), labels,
                            detail::student_options(options, options.softcap))
      .with_teacher(teacher_hidden, sharded_weight<U, D...>(teacher_head), options)
      .write(buffers);
}

// Over ranks. Each gives its own shard of both heads.

template <Floating T, Floating U, Index L, Device D, detail::AnyHead<T, D> Head,
          detail::AnyHead<U, D> TeacherHead>
tensor<float, D> linear_divergence(const vocabulary_shards<D>& split, const tensor<T, D>& hidden,
                                   const Head& head, const tensor<U, D>& teacher_hidden,
                                   const TeacherHead& teacher_head, const tensor<L, D>& labels,
                                   const divergence_options<D>& options = {}) {
  return detail::run_over_ranks(
      split, detail::own_shard("linear_divergence", hidden, head, teacher_hidden, teacher_head,
                               labels, options));
}

template <Floating T, Floating U, Index L, Device D, detail::AnyHead<T, D> Head,
          detail::AnyHead<U, D> TeacherHead>
void linear_divergence_into(const vocabulary_shards<D>& split, const tensor<T, D>& hidden,
                            const Head& head, const tensor<U, D>& teacher_hidden,
                            const TeacherHead& teacher_head, const tensor<L, D>& labels,
                            const loss_buffers<T, D>& buffers,
                            const divergence_options<D>& options = {}) {
  detail::write_over_ranks(split,
                           detail::own_shard("linear_divergence_into", hidden, head, teacher_hidden,
                                             teacher_head, labels, options),
                           buffers);
}

template <class D, class X, class W, class U, class V, class Y,
          class Fix = detail::divergence_advice<X, W, U, V, Y, D>>
void linear_divergence(const vocabulary_shards<D>&, const X&, const W&, const U&, const V&,
                       const Y&, const divergence_options<D>& = {}) = delete;
template <class D, class X, class W, class U, class V, class Y,
          class Fix = detail::divergence_advice<X, W, U, V, Y, D>>
void linear_divergence_into(const vocabulary_shards<D>&, const X&, const W&, const U&, const V&,
                            const Y&, const loss_buffers<typename X::value_type, D>&,
                            const divergence_options<D>& = {}) = delete;

}  // namespace berth
