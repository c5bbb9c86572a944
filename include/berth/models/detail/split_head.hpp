// Vocabulary parallelism in a pipeline: the head, and a tied embedding, have a shard on each
// device.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/loss/detail/split.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/quant/loss.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// `x` on each shard's device. The gradients return one by one, and are summed in float only when
/// the backward pass reaches `x`, so that its device need not wait for the copies.
BERTH_LAZY inline std::vector<variable> sent_to_shards(const variable& x,
                                                       const std::vector<weight_data>& shards) {
  const auto add_term = [](const array& gradient, gradient_sink& inputs) {
    const gradient_buffer sum = inputs.float_buffer(0);
    map_into(sum.data, formula::add, gradient, sum.accumulate ? operand(sum.data) : 0.0F);
  };
  std::vector<variable> copies;
  copies.reserve(shards.size());
  for (const weight_data& each : shards)
    copies.push_back(transferred(each.place(), record("replicate", x.value, {x.origin}, add_term)));
  return copies;
}

/// Sends a loss's operands to the shards of `head`. Of its tensors, `settings` may have `n_items`
/// and `loss_scale`.
BERTH_LAZY inline std::vector<loss_shard> loss_shards(const variable& hidden,
                                                      const std::vector<weight_data>& head,
                                                      const array& labels,
                                                      const loss_settings& settings) {
  std::vector<loss_shard> shards;
  for (variable& input : sent_to_shards(hidden, head)) {
    device& place = input.value.place();
    loss_settings own = settings;
    for (scalar_value* each : {&own.n_items, &own.loss_scale})
      each->stored = transferred(place, each->stored);
    shards.push_back({std::move(input), head_from(head[shards.size()], hidden.value.type),
                      moved_to(place, labels), std::move(own)});
  }
  return shards;
}

/// The loss, or the labels' log-probabilities, on the last shard's device.
BERTH_LAZY inline variable loss_of_shards(const std::vector<loss_shard>& shards, bool log_probs) {
  std::vector<i64> sizes;
  std::vector<device*> places;
  for (const loss_shard& each : shards) {
    sizes.push_back(each.head.value().extents[0]);
    places.push_back(&each.labels.place());
  }
  const vocabulary_split split = split_here(std::move(sizes));
  const std::vector<variable> equal =
      log_probs ? split_log_probabilities(split, shards) : split_loss(split, shards);
  std::vector<std::shared_ptr<node>> origins;
  origins.reserve(equal.size());
  for (const variable& each : equal) origins.push_back(each.origin);
  return record("split head", equal.back().value, std::move(origins),
                [places](const array& gradient, gradient_sink& inputs) {
                  for (std::size_t i = 0; i < places.size(); ++i)
                    inputs.add(i, moved_to(*places[i], gradient));
                });
}

/// Shard `index`'s term of an embedding lookup, sent to the first shard's device: the rows that it
/// has, and zeros for the other ids.
BERTH_LAZY inline variable lookup_term(const std::vector<weight_data>& table, std::size_t index,
                                       const array& ids, i64 padding_id) {
  region own{table[index].extents(), 0, 0, table[index].extents()[0]};
  own.whole[0] = 0;
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (i == index) own.first = own.whole[0];
    own.whole[0] += table[i].extents()[0];
  }
  return transferred(
      table[0].place(),
      embed_variable(table[index].plain, moved_to(table[index].place(), ids), padding_id, &own));
}

/// The sum is exact in any type, since each row is zero in all terms but one.
BERTH_LAZY inline variable sum_of_lookups(const std::vector<variable>& terms) {
  if (terms.size() == 1) return terms[0];
  const array sum = map(formula::add, terms[0].value, terms[1].value);
  std::vector<std::shared_ptr<node>> origins;
  for (const variable& each : terms) {
    if (origins.size() >= 2) map_into(sum, formula::add, sum, each.value);
    origins.push_back(each.origin);
  }
  return record("embed", sum, std::move(origins),
                [count = terms.size()](const array& gradient, gradient_sink& inputs) {
                  for (std::size_t i = 0; i < count; ++i) inputs.add(i, gradient);
                });
}

}  // namespace berth::detail
