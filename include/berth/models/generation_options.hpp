// Options and results of generation.
#pragma once

#include <berth/nn/sample.hpp>

#include <functional>
#include <vector>

namespace berth {

/// The token ids of prompts, which may differ in length.
using prompt_list = std::vector<std::vector<std::int32_t>>;

struct completion {
  std::vector<std::int32_t> tokens;  ///< the new ones
  std::vector<float> log_probs;      ///< of each token under the model, before any sampling option
  bool stopped = false;              ///< the last token is a stop token
  bool context_full = false;         ///< the model's context ended it before any of the options did
  bool cancelled = false;            ///< `on_token` ended it
};

struct generation_options {
  std::int64_t new_tokens = 64;  ///< the most that a completion has
  std::int64_t samples = 1;  ///< completions of each prompt, which share its prefill and KV cache
  sampling_options sampling{};
  std::uint64_t seed = 0;
  std::vector<std::int32_t> stop_tokens{};  ///< `stop_tokens_of` gives the model's
  /// The sequences that a device works on at a time. A split model has a group of so many for each
  /// device. The samples of one prompt stay together, even if they are more.
  std::int64_t batch = 16;
  std::int64_t max_length = 0;  ///< the most tokens of a prompt and its completion, or 0 for any
  std::int64_t min_new_tokens = 0;  ///< the stop tokens are banned for so many tokens

  // The logits processors, which come before `sampling`, and see the prompt's tokens too.
  /// Divides the positive logits of the tokens so far, and multiplies their negative ones.
  float repetition_penalty = 1;
  std::int64_t no_repeat_ngram = 0;  ///< no n-gram of this size repeats; 0 for no limit
  /// Banned token sequences: the last token of each is never sampled after its others.
  std::vector<std::vector<std::int32_t>> banned{};

  /// For streaming: gets a completion after each of its tokens, and returns false to end it. The
  /// host then waits for every token, which changes none of them.
  std::function<bool(const completion&)> on_token{};

  /// Whether any logit may be changed before `sampling`.
  bool penalizes() const {
    return repetition_penalty != 1 || no_repeat_ngram > 0 || !banned.empty() || min_new_tokens > 0;
  }
};

}  // namespace berth
