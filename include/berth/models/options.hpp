// How a decoder is split over devices, and which of its parameters are trained.
#pragma once

#include <berth/io/adapter.hpp>
#include <berth/nn/experts.hpp>

#include <optional>
#include <vector>

namespace berth {

/// What a decoder keeps in pinned host memory, and copies to its devices beside their work.
struct offload_options {
  /// The blocks' frozen weights. A device then holds two blocks at a time.
  bool weights = false;
  /// The blocks' inputs, until their backward pass. It implies `recompute`.
  bool activations = false;
  /// So many micro-batches pass a block together, and share one copy of its weights to the device.
  /// `split_plan::group` has a number that fits.
  std::size_t group = 1;
  /// With `activations`, the gated MLP and attention run in tiles beyond so many tokens.
  std::int64_t tile_tokens = 16384;
};

struct decoder_options {
  /// How many blocks each device gets; by default as even as can be.
  std::vector<std::int64_t> blocks{};
  /// What is trained: new adapters, those of `adapter`, or with `full` every weight. The default
  /// targets stand for all linear layers of the family's blocks.
  std::optional<lora_options> lora{};
  /// `lora`, if also given, gives its scale, dropout and targets.
  const peft_adapter* adapter = nullptr;
  bool full = false;
  /// Activation checkpointing: keeps only each block's input, and recomputes the block in backward.
  bool recompute = false;
  std::uint64_t seed = 0;  ///< of new adapters and of dropout
  /// Vocabulary parallelism: every device gets a shard of the head, and of a tied embedding.
  bool split_head = false;
  offload_options offload{};
};

/// Options of `layer_loader::experts`.
struct experts_options {
  /// transformers has always had this model's experts as stacks. So has a random model then, and as
  /// in peft only the targets experts.gate_up_proj and experts.down_proj adapt them.
  bool stacked = false;
  expert_gate gate{};
  bool inputs_first = false;  ///< the files' plain stacks are [experts, in, out]
  bool bias = false;          ///< NAME.gate_up_proj_bias and NAME.down_proj_bias
};

}  // namespace berth
