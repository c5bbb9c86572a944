// What GRPO learns from: the rewards of completions.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/models/generation_options.hpp>

#include <cmath>
#include <functional>
#include <limits>

namespace berth {

/// A completion of one prompt of a data set.
struct grpo_sample : completion {
  std::size_t row = 0;
};

/// The reward of a completion that cannot be judged. It is left out of its group, as TRL's `None`.
inline constexpr double no_reward = std::numeric_limits<double>::lowest();

/// Returns a reward for each of a rank's samples. `prompts` is the job's training or
/// evaluation data, and has any extra keys, such as the right answer. To stop the run, throw.
using reward_function = std::function<std::vector<double>(const token_dataset& prompts,
                                                          std::span<const grpo_sample> samples)>;

/// The rewards of one prompt's completions, less their mean, over their standard deviation plus
/// 1e-4, as TRL has them. Equal rewards give exactly 0, and so does `no_reward`.
inline std::vector<float> group_advantages(std::span<const double> rewards) {
  std::vector<double> given(rewards.begin(), rewards.end());
  std::erase(given, no_reward);
  const auto count = static_cast<double>(given.size());
  double mean = 0;  // above the first
  for (const double reward : given) mean += (reward - given[0]) / count;
  double squares = 0;
  for (const double reward : given) squares += std::pow(reward - given[0] - mean, 2);
  const double spread = std::sqrt(squares / std::max(count - 1, 1.0)) + 1e-4;
  std::vector<float> advantages;
  advantages.reserve(rewards.size());
  for (const double reward : rewards) {
    advantages.push_back(
        reward == no_reward ? 0 : static_cast<float>((reward - given[0] - mean) / spread));
  }
  return advantages;
}

}  // namespace berth
