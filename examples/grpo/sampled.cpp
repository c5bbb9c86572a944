// GRPO from prompts, as the library's `grpo_job`.
#include <berth/train/compute_type.hpp>

#include "../open_rows.hpp"
#include "../split_flags.hpp"
#include "reward_command.hpp"
#include "rewards.hpp"
#include "settings.hpp"

namespace grpo {
namespace {

using namespace berth;

decoder_options what_to_train(const settings& asked, const examples::training_start& start) {
  const std::int64_t rank = asked.lora_rank.value_or(16);
  decoder_options model =
      start.with_adapter({.rank = rank, .alpha = 2 * static_cast<double>(rank)});
  model.recompute = asked.recompute;
  model.seed = asked.training.batch.seed;
  if (asked.lora_rank && rank != model.lora->rank) {
    throw usage_error("--lora-rank contradicts the adapter to go on from, whose rank is " +
                      std::to_string(model.lora->rank) + "; leave it out");
  }
  return model;
}

training_options options_from(const settings& asked, const model_weights& weights) {
  training_options options = asked.training;
  const std::size_t devices = parse_devices(asked.devices).size();
  options.split = examples::parse_split(asked.split, devices, weights.config().blocks);
  options.memory_limits = examples::parse_limits(asked.max_memory, devices);
  options.measure = " " + asked.reward + asked.reward_command;
  return options;
}

}  // namespace

int train_on_sampled(const settings& asked, const examples::training_start& start,
                     const generation_options& sampling) {
  const auto& weights = start.weights;
  const decoder_options trained = what_to_train(asked, start);
  const auto open = [&](const std::string& path) {
    token_dataset rows = examples::open_rows(
        path, weights, {.vocabulary = weights.vocabulary(weights.resolve(trained).adapter)});
    // A missing answer is found now, not when its row comes up.
    for (std::size_t row = 0; row < rows.size() && !asked.reward.empty(); ++row)
      answer_of(rows, row);
    return rows;
  };
  const reward_function reward = asked.reward.empty()
                                     ? command_reward(asked.reward_command, asked.reward_timeout)
                                     : built_in_reward(asked.reward);
  grpo_job job(weights, trained, open(asked.data), {sampling, asked.beta.value_or(0)},
               options_from(asked, weights),
               asked.eval.empty() ? std::nullopt : std::optional(open(asked.eval)));
  return with_type_and_devices(asked.type, asked.devices, [&]<class T, class... D>(T, D...) {
    return job.run(decoder<any_family, T, D...>(weights, job.plan<D...>(dtype_of<T>)), reward);
  });
}

}  // namespace grpo
