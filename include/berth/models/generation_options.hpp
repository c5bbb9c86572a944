// What generation is told, and what it gives.
#pragma once

#include <berth/nn/sample.hpp>

#include <vector>

namespace berth {

/// The token ids of prompts, which may differ in length.
using prompt_list = std::vector<std::vector<std::int32_t>>;

struct generation_options {
  std::int64_t new_tokens = 64;  ///< the most that a completion has
  std::int64_t samples = 1;      ///< completions of each prompt, which share the work on it
  sampling_options sampling{};
  std::uint64_t seed = 0;
  std::vector<std::int32_t> stop_tokens{};  ///< `stop_tokens_of` gives the model's
  /// The sequences that a device works on at a time. A split model has a group of so many for each
  /// device. The samples of one prompt stay together, even if they are more.
  std::int64_t batch = 16;
};

struct completion {
  std::vector<std::int32_t> tokens;  ///< the new ones
  std::vector<float> log_probs;      ///< of each by the model, whatever the `sampling`
  bool stopped = false;              ///< the last token is a stop token
};

}  // namespace berth
