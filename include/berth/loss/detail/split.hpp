// The losses with a vocabulary in shards, on this process's devices or over ranks. The functions
// are defined in split.inl.
#pragma once

#include <berth/loss/detail/settings.hpp>

namespace berth::detail {

/// One device's operands. The labels and the class weights are those of the whole vocabulary.
struct loss_shard {
  variable input;                   ///< its logits, or the hidden states
  std::optional<head_source> head;  ///< none for given logits
  array labels;
  loss_settings settings;
  // Without a graph.
  array loss{};
  loss_gradients buffers{};
};

struct vocabulary_split {
  std::vector<i64> sizes;  ///< of all shards
  std::size_t first_here;  ///< the index of this process's first
  /// From a dense array on each shard here to all shards' arrays, one after another, on each of
  /// them.
  std::function<std::vector<array>(const std::vector<array>&)> gather;
};

/// The whole loss on each shard. Its backward function gives that shard's gradients, of which that
/// of the hidden states is one term of a sum, and needs nothing from the others.
std::vector<variable> split_loss(const vocabulary_split& split,
                                 const std::vector<loss_shard>& shards);

std::vector<variable> split_log_probabilities(const vocabulary_split& split,
                                              std::vector<loss_shard> shards);

void split_loss_buffers(const vocabulary_split& split, const std::vector<loss_shard>& shards);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/loss/detail/split.inl>
#endif
