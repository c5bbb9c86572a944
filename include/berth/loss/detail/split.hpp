// Vocabulary-parallel losses, over this process's devices or over ranks.
#pragma once

#include <berth/loss/detail/settings.hpp>

namespace berth::detail {

/// One device's operands. The labels and the class weights are those of the whole vocabulary.
struct loss_shard {
  variable input;                   ///< its logits, or the hidden states
  std::optional<head_source> head;  ///< none if `input` is the logits
  array labels;
  loss_settings settings;
  // Without a graph.
  array loss{};
  loss_gradients buffers{};
};

struct vocabulary_split {
  std::vector<i64> sizes;  ///< of all shards
  std::size_t first_here;  ///< the index of this process's first shard
  /// All-gather: takes a dense array from each local shard, and gives each the concatenation over
  /// all shards.
  std::function<std::vector<array>(const std::vector<array>&)> gather;
};

/// Shards that are all in this process.
BERTH_LAZY vocabulary_split split_here(std::vector<i64> sizes);

/// Returns the full loss on each shard. Backward needs no communication, and gives the shard's own
/// gradients; that of the hidden states is a partial sum.
BERTH_LAZY std::vector<variable> split_loss(const vocabulary_split& split,
                                            const std::vector<loss_shard>& shards);

BERTH_LAZY std::vector<variable> split_log_probabilities(const vocabulary_split& split,
                                                         std::vector<loss_shard> shards);

BERTH_LAZY void split_loss_buffers(const vocabulary_split& split,
                                   const std::vector<loss_shard>& shards);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/loss/detail/split.inl>
#endif
