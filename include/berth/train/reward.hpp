// What GRPO learns from: the rewards of completions.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/train/task.hpp>

#include <cmath>
#include <functional>
#include <limits>

namespace berth {

/// A completion of one prompt of a data set.
struct grpo_sample : completion {
  std::size_t row = 0;
  run_position position{};  ///< of the policy that has sampled it
};

/// The reward of a completion that cannot be judged. It is left out of its group, as TRL's `None`.
inline constexpr double no_reward = std::numeric_limits<double>::lowest();

/// Returns a reward for each of a rank's samples. `prompts` is the job's training or
/// evaluation data, and has any extra keys, such as the right answer. To stop the run, throw.
using reward_function = std::function<std::vector<double>(const token_dataset& prompts,
                                                          std::span<const grpo_sample> samples)>;

namespace detail {

/// Of one prompt's rewards, without `no_reward`. The mean is kept as its distance from the first
/// reward, so that equal rewards have a deviation of exactly 0.
struct group_statistics {
  explicit group_statistics(std::span<const double> rewards) {
    std::vector<double> given(rewards.begin(), rewards.end());
    std::erase(given, no_reward);
    if (given.empty()) return;
    first = given[0];
    const auto count = static_cast<double>(given.size());
    for (const double reward : given) offset += (reward - first) / count;
    double squares = 0;
    for (const double reward : given) squares += std::pow(reward - first - offset, 2);
    deviation = std::sqrt(squares / std::max(count - 1, 1.0));
  }

  double first = 0, offset = 0, deviation = 0;
};

}  // namespace detail

/// The rewards of one prompt's completions, minus their mean, over their standard deviation plus
/// 1e-4, as in TRL. Equal rewards give exactly 0, and so does `no_reward`.
inline std::vector<float> group_advantages(std::span<const double> rewards) {
  const detail::group_statistics group(rewards);
  std::vector<float> advantages;
  advantages.reserve(rewards.size());
  for (const double reward : rewards) {
    const double centred = reward == no_reward ? 0 : reward - group.first - group.offset;
    advantages.push_back(static_cast<float>(centred / (group.deviation + 1e-4)));
  }
  return advantages;
}

}  // namespace berth
