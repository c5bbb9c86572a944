// The all-gathers and all-reduces of the vocabulary-parallel losses.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/parallel/split_loss.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE vocabulary_split split_over(const rank_group& ranks, std::vector<i64> sizes,
                                              const loss_shard& own) {
  const shape& extents = own.head ? own.head->extents : own.input.value.extents;
  const i64 classes = extents.rank() == 0 ? 0 : extents[own.head ? 0 : -1];
  if (sizes.empty()) sizes.assign(static_cast<std::size_t>(ranks.size()), classes);
  require(std::ssize(sizes) == ranks.size() && std::ranges::min(sizes) >= 0, own.settings.operation,
          ": vocabulary_shards needs a size of at least 0 for each of the ", ranks.size(),
          " ranks");
  const auto gather = [ranks](const std::vector<array>& mine) {
    return std::vector{ranks.run({.kind = collective_kind::all_gather}, mine[0])};
  };
  return {std::move(sizes), static_cast<std::size_t>(ranks.rank()), gather};
}

BERTH_OUT_OF_LINE variables as_terms(variables losses) {
  for (std::size_t i = 1; i < losses.size(); ++i)
    losses[i].value = filled(losses[i].value.place(), dtype::f32, losses[i].value.extents, 0.0F);
  return losses;
}

BERTH_OUT_OF_LINE void split_here_into(const vocabulary_split& split,
                                       std::vector<loss_shard> shards) {
  std::vector<array> other_terms;
  for (std::size_t i = 1; i < shards.size(); ++i)
    other_terms.push_back(std::exchange(shards[i].loss, {}));
  split_loss_buffers(split, shards);
  for (const array& term : other_terms) {
    if (term && !shards[0].buffers.input.accumulate) map_into(term, formula::copy, 0.0F);
  }
}

BERTH_OUT_OF_LINE variable loss_over_ranks(const rank_group& ranks, const std::vector<i64>& sizes,
                                           bool sums, loss_shard own, bool log_probs) {
  const vocabulary_split split = split_over(ranks, sizes, own);
  if (own.head && sums) own.input = ranks.recorded({}, collective{}, own.input);
  return (log_probs ? split_log_probabilities(split, {own}) : split_loss(split, {own}))[0];
}

BERTH_OUT_OF_LINE void loss_over_ranks_into(const rank_group& ranks, const std::vector<i64>& sizes,
                                            bool sums, loss_shard own) {
  const gradient_buffer d_hidden = own.buffers.input;
  sums = sums && own.head && d_hidden.data && ranks.size() > 1;
  // The buffer's earlier contents must not be all-reduced.
  if (sums && d_hidden.accumulate) {
    require_distinct_elements(own.settings.operation, d_hidden.data);
    own.buffers.input.data =
        filled(d_hidden.data.place(), d_hidden.data.type, d_hidden.data.extents, 0.0F);
  }
  split_loss_buffers(split_over(ranks, sizes, own), {own});
  if (!sums) return;
  map_into(d_hidden.data, formula::add, ranks.run({}, own.buffers.input.data),
           d_hidden.accumulate ? operand(d_hidden.data) : 0.0F);
}

}  // namespace berth::detail
