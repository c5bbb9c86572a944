// Sampling a step's completions, and having them rewarded.
#pragma once

#include <berth/models/generate.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/policy_passes.hpp>
#include <berth/train/detail/together.hpp>
#include <berth/train/reward.hpp>

namespace berth::detail {

class grpo_task {
 public:
  grpo_task(job_state& job, const std::shared_ptr<const decoder_core>& model,
            std::span<const stage_site> sites, const grpo_options& options,
            const reward_function& reward)
      : job_(job),
        model_(*model),
        home_(sites.front().place()),
        options_(options),
        reward_(reward),
        passes_(model, sites, options) {}

  step_work work_on(const batch_rows& step) const {
    const rewarded own = rewarded_share(job_.data, step);
    const auto group = static_cast<std::size_t>(options_.generation.samples);
    std::vector<judged_row> rows;
    i64 tokens = 0, routed = 0;
    const bool only_advantages = options_.beta == 0 && job_.router_loss() == 0;
    for (std::size_t first = 0; first < own.samples.size(); first += group) {
      const auto advantages = group_advantages(std::span(own.rewards).subspan(first, group));
      for (std::size_t i = 0; i < group; ++i) {
        const grpo_sample& sample = own.samples[first + i];
        tokens += std::ssize(sample.tokens);
        // Such a row has no gradient. One stays, so that every parameter gets one, if only zeros.
        if (advantages[i] == 0 && only_advantages && !rows.empty()) continue;
        rows.push_back(judged(job_.data[sample.row].ids, sample.tokens, advantages[i]));
        if (job_.drops_out()) rows.back().dropout_seed = own.keys[first / group] * group + i;
        routed += std::ssize(rows.back().ids);
      }
    }
    const std::vector<i64> sums = combined_over_ranks(home_, {tokens, routed}, collective_op::sum);
    tokens = sums[0];
    const auto run = [this, tokens, rows = std::move(rows)](const array& scale,
                                                            const pipeline_options& training) {
      return passes_(rows, job_.micro_batches, tokens, scale, training, job_.reference);
    };
    return {run, tokens, tokens, total_of(own).mean(), sums[1]};
  }

  std::optional<double> evaluate() const try {
    const token_dataset& prompts = job_.evaluation ? *job_.evaluation : job_.data;
    reward_total all;
    for (i64 i = 0; i < job_.evaluation_batches->steps_an_epoch(); ++i) {
      if (agreed_signal(home_) != 0) return {};
      const reward_total part =
          total_of(rewarded_share(prompts, job_.evaluation_batches->after(i)));
      all = {all.sum + part.sum, all.count + part.count};
    }
    return all.mean();
  } catch (const not_finite& error) {
    throw failed_together(error.what());
  }

 private:
  struct rewarded {
    std::vector<grpo_sample> samples;
    std::vector<double> rewards;
    std::vector<u64> keys;  ///< of each prompt
  };

  struct reward_total {
    double sum = 0;
    i64 count = 0;

    double mean() const { return count == 0 ? NAN : sum / static_cast<double>(count); }
  };

  /// A row's seed is its place in the run, so its draws do not depend on the ranks or on resuming.
  rewarded rewarded_share(const token_dataset& data, const batch_rows& step) const {
    prompt_list prompts;
    std::vector<u64> keys;
    std::vector<std::size_t> indices;
    for (auto i = static_cast<std::size_t>(job_.launch.rank); i < step.rows.size();
         i += static_cast<std::size_t>(job_.launch.size)) {
      prompts.emplace_back(step.rows[i].ids.begin(), step.rows[i].ids.end());
      keys.push_back(step.dropout_seeds[i]);
      indices.push_back(step.indices[i]);
    }
    rewarded own{.samples = {}, .rewards = {}, .keys = keys};
    fail_together(home_, [&] {
      if (prompts.empty()) return;
      const auto group = static_cast<std::size_t>(options_.generation.samples);
      for (completion& each : completions_of(prompts, keys))
        own.samples.push_back({std::move(each), indices[own.samples.size() / group]});
      own.rewards = reward_(data, own.samples);
      require(own.rewards.size() == own.samples.size(), "the reward function gave ",
              own.rewards.size(), " rewards for ", own.samples.size(), " completions");
      for (std::size_t i = 0; i < own.rewards.size(); ++i) {
        if (!std::isfinite(own.rewards[i]))
          fail(data.origin(own.samples[i].row), ": a completion has the reward ", own.rewards[i]);
      }
    });
    return own;
  }

  std::vector<completion> completions_of(const prompt_list& prompts,
                                         std::span<const u64> keys) const try {
    return generate_with(model_, rows_of(prompts), options_.generation, keys);
  } catch (const not_finite&) {
    throw not_finite("the logits are not finite; " + job_.remedy());
  }

  /// Of the rewards that were given, over all ranks. Their bits travel, as tensors have no doubles.
  reward_total total_of(const rewarded& own) const {
    std::vector<double> given = own.rewards;
    std::erase(given, no_reward);
    std::vector<i64> sums(static_cast<std::size_t>(job_.launch.size));
    sums[static_cast<std::size_t>(job_.launch.rank)] =
        same_bits<i64>(std::accumulate(given.begin(), given.end(), 0.0));
    sums.push_back(std::ssize(given));
    sums = combined_over_ranks(home_, sums, collective_op::sum);
    reward_total all{.count = sums.back()};
    for (const i64 bits : std::span(sums).first(sums.size() - 1))
      all.sum += same_bits<double>(bits);
    return all;
  }

  static judged_row judged(std::span<const std::int32_t> prompt,
                           const std::vector<std::int32_t>& tokens, float advantage) {
    judged_row row{
        {prompt.begin(), prompt.end()}, std::vector(prompt.size(), ignored_label), advantage};
    row.ids.insert(row.ids.end(), tokens.begin(), tokens.end());
    row.labels.insert(row.labels.end(), tokens.begin(), tokens.end());
    return row;
  }

  job_state& job_;
  const decoder_core& model_;
  device& home_;
  const grpo_options& options_;
  const reward_function& reward_;
  policy_passes passes_;
};

}  // namespace berth::detail
