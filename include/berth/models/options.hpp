// How a decoder is split, and what of it learns.
#pragma once

#include <berth/io/adapter.hpp>

#include <optional>
#include <vector>

namespace berth {

struct decoder_options {
  /// How many blocks each device gets; by default as even as can be.
  std::vector<std::int64_t> blocks{};
  /// What is trained: new adapters, those of `adapter`, or with `full` every weight. The default
  /// targets stand for all linear layers of the family's blocks.
  std::optional<lora_options> lora{};
  /// `lora`, if also given, gives its scale, dropout and targets.
  const peft_adapter* adapter = nullptr;
  bool full = false;
  /// Keep only each block's input for the backward pass, and run the block again there.
  bool recompute = false;
  std::uint64_t seed = 0;  ///< of new adapters and of dropout
};

}  // namespace berth
