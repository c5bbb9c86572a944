// The built-in rewards, which compare a completion with its prompt's `answer_ids`.
#pragma once

#include <berth/train/reward.hpp>

#include <nlohmann/json.hpp>

namespace grpo {

using token_list = std::vector<std::int32_t>;

inline token_list answer_of(const berth::token_dataset& prompts, std::size_t row) {
  const nlohmann::json ids = prompts.extras(row)["answer_ids"];
  const auto is_token = [](const nlohmann::json& id) {
    return id.is_number() && id >= 0 && id <= INT32_MAX && id == id.get<std::int32_t>();
  };
  if (!ids.is_array() || ids.empty() || !std::all_of(ids.begin(), ids.end(), is_token)) {
    throw berth::file_error(
        prompts.origin(row) +
        ": --reward needs answer_ids, a list of token ids; prepare.py --prompts "
        "makes it of a record's \"answer\"");
  }
  return ids;
}

/// The F1 score: twice the tokens that both have, over the tokens of both.
inline double overlap(token_list said, token_list answer) {
  std::ranges::sort(said);
  std::ranges::sort(answer);
  token_list both;
  std::ranges::set_intersection(said, answer, std::back_inserter(both));
  return 2 * static_cast<double>(both.size()) / static_cast<double>(said.size() + answer.size());
}

/// `name` is "exact" or "overlap". The stop token is no part of what was said.
inline berth::reward_function built_in_reward(const std::string& name) {
  return [exact = name == "exact"](const berth::token_dataset& prompts,
                                   std::span<const berth::grpo_sample> samples) {
    std::vector<double> rewards;
    for (const berth::grpo_sample& sample : samples) {
      const token_list said(sample.tokens.begin(), sample.tokens.end() - (sample.stopped ? 1 : 0));
      const token_list answer = answer_of(prompts, sample.row);
      rewards.push_back(exact ? static_cast<double>(said == answer) : overlap(said, answer));
    }
    return rewards;
  };
}

}  // namespace grpo
