// A reward from a command that reads and writes JSON Lines.
#pragma once

#include <berth/train/reward.hpp>

#include <nlohmann/json.hpp>
#include <sstream>

#include "filter.hpp"

namespace grpo {

inline nlohmann::json json_of(const berth::token_dataset& prompts,
                              const berth::grpo_sample& sample) {
  return {{"input_ids", prompts[sample.row].ids},
          {"tokens", sample.tokens},
          {"stopped", sample.stopped},
          {"row", prompts.extras(sample.row)}};
}

/// The start of a line of output, quoted.
inline std::string excerpt_of(const std::string& line) {
  return nlohmann::json(line.substr(0, 80))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Each line that is not blank has a number or null, or an object with one as its "reward".
inline std::vector<double> rewards_in(const std::string& output, std::size_t expected) {
  std::vector<double> rewards;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    const auto value = nlohmann::json::parse(line, nullptr, false);
    const nlohmann::json& reward = value.contains("reward") ? value["reward"] : value;
    if (!reward.is_number() && !reward.is_null()) {
      throw std::runtime_error("wrote " + excerpt_of(line) + " for completion " +
                               std::to_string(rewards.size() + 1) +
                               R"(, not a number, null or {"reward": number})");
    }
    rewards.push_back(reward.is_null() ? berth::no_reward : reward.get<double>());
  }
  if (rewards.size() == expected) return rewards;
  throw std::runtime_error("wrote " + std::to_string(rewards.size()) + " rewards for " +
                           std::to_string(expected) + " completions");
}

/// The command runs once a step on each rank.
inline berth::reward_function command_reward(const std::string& command, double seconds) {
  return [=, group = std::make_shared<examples::process_group>()](
             const berth::token_dataset& prompts, std::span<const berth::grpo_sample> samples) {
    std::string lines;
    for (const berth::grpo_sample& sample : samples)
      lines += json_of(prompts, sample).dump() + '\n';
    try {
      return rewards_in(filtered(*group, command, lines, seconds), samples.size());
    } catch (const std::exception& error) {
      throw std::runtime_error("the reward command '" + command + "' " + error.what());
    }
  };
}

}  // namespace grpo
