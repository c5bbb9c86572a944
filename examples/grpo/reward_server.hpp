// Rewards from a command that stays running, and so may keep a tokenizer or a model loaded.
#pragma once

#include <berth/train/observer.hpp>

#include "../common/coprocess.hpp"
#include "reward_command.hpp"

namespace grpo {

/// A request and its reply are a JSON line each; docs/grpo.md has their keys. As an observer, it
/// adds the last reply's metrics and text to the step's report.
class reward_server final : public berth::training_observer {
 public:
  /// `first` may be null. Otherwise the server is told each completion's reward by it.
  reward_server(const std::string& command, double seconds, berth::reward_function first)
      : process_(command, true, seconds, "--reward-timeout"), first_(std::move(first)) {
    exchange({{"samples", nlohmann::json::array()}});  // so that it fails before the model loads
  }

  std::vector<double> rewards(const berth::token_dataset& prompts,
                              std::span<const berth::grpo_sample> samples) {
    const berth::run_position& at = samples.front().position;
    nlohmann::json request{{"step", at.steps_done}, {"steps", at.total_steps}, {"epoch", at.epoch}};
    const std::vector<double> given = first_ ? first_(prompts, samples) : std::vector<double>();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      nlohmann::json& sample = request["samples"].emplace_back(json_of(prompts, samples[i]));
      if (first_ && given[i] != berth::no_reward) sample["reward"] = given[i];
    }
    return exchange(request);
  }

  void annotate(berth::step_report& report) override {
    report.metrics.insert(report.metrics.end(), metrics_.begin(), metrics_.end());
    report.note = shown_ + (shown_.empty() || report.note.empty() ? "" : "\n") + report.note;
  }

 private:
  std::vector<double> exchange(const nlohmann::json& request) try {
    process_.send(request.dump());
    const std::string line = process_.receive();
    const auto reply = nlohmann::json::parse(line, nullptr, false);
    if (reply.contains("error"))
      throw std::runtime_error("failed: " + reply["error"].get<std::string>());
    const auto is_reward = [](const nlohmann::json& one) {
      return one.is_number() || one.is_null();
    };
    const std::size_t count = request["samples"].size();
    if (!reply.contains("rewards") || !reply["rewards"].is_array() ||
        reply["rewards"].size() != count ||
        !std::all_of(reply["rewards"].begin(), reply["rewards"].end(), is_reward)) {
      throw std::runtime_error("wrote " + excerpt_of(line) + R"(, not {"rewards": [...]} with )" +
                               std::to_string(count) + " numbers or nulls");
    }
    shown_ = reply.value("show", "");
    metrics_.clear();
    const nlohmann::json metrics = reply.value("metrics", nlohmann::json::object());
    for (const auto& each : metrics.items())
      metrics_.push_back({each.key(), each.value().get<double>()});
    std::vector<double> all;
    for (const nlohmann::json& one : reply["rewards"])
      all.push_back(one.is_null() ? berth::no_reward : one.get<double>());
    return all;
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string("the reward server ") + error.what());
  }

  examples::coprocess process_;
  berth::reward_function first_;
  berth::metric_list metrics_;
  std::string shown_;
};

}  // namespace grpo
