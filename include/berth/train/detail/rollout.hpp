// A micro-batch of GRPO.
#pragma once

#include <berth/models/detail/decoder_core.hpp>

namespace berth::detail {

/// Prompts with their completions. Only `tokens` travels: the rest is on the head's device.
struct rollout {
  any_tokens tokens;
  array targets;
  tensor<float, erased_device> advantages;  ///< of each token, and 0 within a prompt
  tensor<float, erased_device> reference;   ///< its log-probability; absent if beta is 0
};

}  // namespace berth::detail
