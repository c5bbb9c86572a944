// From spread operands to the shards of a loss, and back. The plain functions are defined in
// split_loss.inl.
#pragma once

#include <berth/loss/detail/split.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/parallel/detail/each_part.hpp>
#include <berth/parallel/detail/spread_options.hpp>
#include <berth/quant/loss.hpp>
#include <berth/tensor/detail/erased_device.hpp>

namespace berth::detail {

/// One shard on each rank. Without `sizes`, all are as large as this one.
BERTH_LAZY vocabulary_split split_over(const rank_group& ranks, std::vector<i64> sizes,
                                       const loss_shard& own);

/// The first shard gives the value, and each passes the gradient on to its own operands.
BERTH_LAZY variables as_terms(variables losses);

BERTH_LAZY void split_here_into(const vocabulary_split& split, std::vector<loss_shard> shards);

/// With `sums`, the gradient of the hidden states is summed over the ranks.
BERTH_LAZY variable loss_over_ranks(const rank_group& ranks, const std::vector<i64>& sizes,
                                    bool sums, loss_shard own, bool log_probs);
BERTH_LAZY void loss_over_ranks_into(const rank_group& ranks, const std::vector<i64>& sizes,
                                     bool sums, loss_shard own);

inline variable part_or_none(const variables& parts, std::size_t index) {
  return parts.empty() ? variable{} : parts[index];
}

/// A sharded head for hidden states of `T`.
template <class Head, class T, class... D>
concept ShardedHead =
    std::same_as<Head, sharded<T, D...>> || std::same_as<Head, sharded_weight<T, D...>>;

template <class Head, class T, class D>
concept AnyHeadFor = HeadFor<Head, T, D> || std::same_as<Head, tensor<T, D>>;

/// A rank's shard of a loss. Without a `head`, `input` is the logits.
template <class T, class L, class D, class... Head>
loss_shard own_shard(const char* name, const tensor<T, D>& input, const tensor<L, D>& labels,
                     const loss_options<D>& options, const Head&... head) {
  return {access::of(input),
          {head_from(access::of(weight<T, D>(head)), dtype_of<T>)...},
          access::of(labels).value,
          {name, options}};
}

/// A rank's shard of a divergence.
template <class T, class Head, class U, class TeacherHead, class L, class D>
loss_shard own_shard(const char* name, const tensor<T, D>& hidden, const Head& head,
                     const tensor<U, D>& teacher_hidden, const TeacherHead& teacher_head,
                     const tensor<L, D>& labels, const divergence_options<D>& options) {
  return {access::of(hidden), head_rule<Head, T, D>::of(head), access::of(labels).value,
          divergence_settings(name, head, teacher_hidden, teacher_head, options)};
}

template <template <class> class Split, class D>
tensor<float, D> run_over_ranks(const Split<D>& split, loss_shard own, bool log_probs = false) {
  return access::make<float, D>(loss_over_ranks(access::of(split.ranks), split.sizes,
                                                split.sum_d_hidden, std::move(own), log_probs));
}

template <class Split, class Buffers>
void write_over_ranks(const Split& split, loss_shard own, const Buffers& buffers) {
  own.loss = buffers.loss.data;
  own.buffers = gradients_in(buffers);
  loss_over_ranks_into(access::of(split.ranks), split.sizes, split.sum_d_hidden, std::move(own));
}

/// One call of a vocabulary-parallel loss. It fills the options' outputs at the end.
template <class... D>
class spread_loss {
 public:
  using options_type = loss_options<device_list<D...>>;

  template <class T, class L>
  spread_loss(const char* name, const sharded<T, D...>& logits, const replicated<L, D...>& labels,
              const options_type& options)
      : options_(options), split_(split_here(logits.sizes())) {
    require(logits.axis() == logits.shape().rank() - 1, name,
            ": shard the logits along their last axis, the vocabulary");
    for (const variable& part : access::of(logits).parts) add(name, part, {}, access::of(labels));
  }

  template <class T, class L>
  spread_loss(const char* name, const replicated<T, D...>& hidden,
              const sharded_weight<T, D...>& head, const replicated<L, D...>& labels,
              const options_type& options)
      : options_(options), split_(split_here(head.sizes())) {
    require(head.axis() == 0, name, ": shard the head along axis 0, the vocabulary");
    for (const weight_data& part : access::of(head))
      add(name, access::of(hidden).part(shards_.size()), head_from(part, dtype_of<T>),
          access::of(labels));
  }

  spread_loss(const spread_loss&) = delete;
  spread_loss& operator=(const spread_loss&) = delete;
  ~spread_loss() = default;

  /// Makes it a divergence. `options` are those that gave the student's.
  template <class U>
  spread_loss& with_teacher(const replicated<U, D...>& hidden, const sharded_weight<U, D...>& head,
                            const divergence_options<device_list<D...>>& options) {
    require(head.axis() == 0 && head.sizes() == split_.sizes, shards_[0].settings.operation,
            ": shard the teacher's head as the student's: along axis 0, and with the same sizes");
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      shards_[i].settings.teacher = teacher_of(
          access::of(hidden).part(i).value, head_from(access::of(head)[i], dtype_of<U>),
          part_or_none(options.teacher_bias.parts, i).value, options.teacher_softcap, options);
    }
    return *this;
  }

  partial<float, D...> loss() { return finish(split_loss(split_, shards_)); }
  partial<float, D...> log_probs() { return finish(split_log_probabilities(split_, shards_)); }

  template <class Buffers>
  void write(const Buffers& to) {
    const variables losses = parts_of(to.loss), inputs = parts_of(to.d_input),
                    weights = parts_of(to.d_weight);
    const variables biases = parts_of(to.d_bias),
                    upstream = tensor_option<device_list<D...>>(to.upstream).parts;
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      const auto buffer = [&](const variables& parts) {
        return gradient_buffer{part_or_none(parts, i).value, to.accumulate};
      };
      shards_[i].loss = buffer(losses).data;
      shards_[i].buffers = {buffer(inputs), buffer(weights), buffer(biases), buffer(upstream).data};
    }
    split_here_into(split_, shards_);
    write_outputs();
  }

 private:
  template <class X>
  static variables parts_of(const X& x) {
    return x.has_value() ? variables{access::of(access::part<D>(x))...} : variables{};
  }

  void add(const char* name, variable input, std::optional<head_source> head,
           const replicas& labels) {
    const std::size_t i = shards_.size();
    const options_type& from = options_;
    loss_settings own(name,
                      loss_options<erased_device>{.reduction = from.reduction,
                                                  .ignore_index = from.ignore_index,
                                                  .shift = from.shift,
                                                  .label_smoothing = from.label_smoothing,
                                                  .z_loss = from.z_loss,
                                                  .logit_scale = from.logit_scale,
                                                  .softcap = from.softcap,
                                                  .counted_rows = from.counted_rows,
                                                  .workspace_bytes = from.workspace_bytes,
                                                  .accumulate_into_grad = from.accumulate_into_grad,
                                                  .path = from.path});
    own.n_items = {from.n_items.host, part_or_none(from.n_items.stored, i)};
    own.loss_scale = {from.loss_scale.host, part_or_none(from.loss_scale.stored, i)};
    own.class_weight = part_or_none(from.class_weight.parts, i);
    own.token_weight = part_or_none(from.token_weight.parts, i);
    own.bias = part_or_none(from.bias.parts, i);
    if (from.lse.target != nullptr) own.lse = &lse_[i];
    if (from.argmax.target != nullptr) own.argmax = &argmax_[i];
    if (from.accuracy.target != nullptr) own.accuracy = &accuracy_[i];
    if (from.entropy.target != nullptr) own.entropy = &entropy_[i];
    shards_.push_back({std::move(input), std::move(head), labels.part(i).value, std::move(own)});
  }

  void write_outputs() const {
    const auto give = []<class T>(replicated<T, D...>* target, const variables& parts) {
      if (target != nullptr) *target = as_replicated<T, D...>(parts);
    };
    give(options_.lse.target, lse_);
    give(options_.argmax.target, argmax_);
    give(options_.accuracy.target, accuracy_);
    give(options_.entropy.target, entropy_);
  }

  partial<float, D...> finish(variables losses) const {
    write_outputs();
    return access::typed<partial<float, D...>>(as_terms(std::move(losses)));
  }

  const options_type& options_;
  vocabulary_split split_;
  std::vector<loss_shard> shards_;
  variables lse_ = variables(sizeof...(D)), argmax_ = lse_, accuracy_ = lse_, entropy_ = lse_;
};

}  // namespace berth::detail
