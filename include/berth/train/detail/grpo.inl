// GRPO's tasks, and the memory plan of a step that samples and trains in turn.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/detail/sharded_weights.hpp>
#include <berth/train/detail/job_state.hpp>
#include <berth/train/detail/log_prob_passes.hpp>
#include <berth/train/detail/ranks.hpp>
#include <berth/train/grpo.hpp>

namespace berth {
namespace detail {

/// The sum of a micro-batch's GRPO losses. `sampled` has the sampling policy's log-probabilities.
inline any_floats summed_grpo_loss(const any_floats& log_probs, const any_floats& sampled,
                                   const scored_batch& part, const grpo_loss_options& options) {
  const any_floats each = grpo_loss(log_probs, sampled, part.reference, part.per_token, options);
  return sum(where(part.head_targets != ignored_label, each, 0));
}

class offline_grpo_task final : public basic_task {
 public:
  offline_grpo_task(const job_state& job, const decoder_handle& model,
                    const grpo_loss_options& options)
      : basic_task(model.home(), {.examples = "completions"}),
        job_(job),
        options_(options),
        passes_(model) {
    passes_.keep_entropy();
  }

  void next_batch(task_batch& batch) override {
    std::vector<float>& advantages = advantages_[batch.data];
    if (advantages.empty()) advantages = given_advantages(*batch.data);
    reward_ = {"reward", 0, 0};
    for (const batch_rows& part : batch.micro_batches) {
      for (const std::size_t row : part.indices) {
        if (!batch.data->has(row, "reward")) continue;
        reward_.sum += batch.data->number(row, "reward");
        ++reward_.count;
      }
    }
    // Usually every step takes all completions, so the reference policy needs to run only once.
    const batch_id id{batch.data, batch.rows.indices};
    const bool repeated = std::exchange(last_, id) == id;
    passes_.load(
        batch, [&](const batch_rows& part, std::size_t i) { return advantages[part.indices[i]]; },
        repeated);
    if (!repeated) job_.reference->during([&] { passes_.score(); });
  }

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    return passes_.run(batch, loss_scale, options,
                       [&](const any_floats& log_probs, const scored_batch& part) {
                         return summed_grpo_loss(log_probs, part.reference, part, options_);
                       });
  }

  metric_list evaluate(const task_batch& batch) override {
    return {loss_metric(batch, erased_loss(batch, {}, {}))};
  }

  metric_list metrics() override { return {reward_, passes_.entropy()}; }

 private:
  using batch_id = std::pair<const token_dataset*, std::vector<std::size_t>>;

  const job_state& job_;
  grpo_loss_options options_;
  log_prob_passes passes_;
  std::map<const token_dataset*, std::vector<float>> advantages_;
  batch_id last_;
  metric reward_;
};

inline constexpr const char* equal_rewards_key = "equal_reward_share";

/// A group with equal rewards has no advantages, so a step of only such groups teaches nothing.
/// This warns after a run's first step, and after 10, 100 and so on in a row.
class equal_rewards_warning final : public training_observer {
 public:
  void annotate(step_report& report) override {
    if (mean_of(report.metrics, equal_rewards_key) < 1) {
      streak_ = 0;
      next_ = 10;
      return;
    }
    if (++streak_ < next_) return;
    next_ *= 10;
    report.note +=
        text(report.note.empty() ? "" : "\n", "warning: in ",
             streak_ == 1 ? "this step" : text("the last ", streak_, " steps"),
             ", the completions of every prompt had equal rewards, so nothing was learnt; ",
             mean_of(report.metrics, "cut_share") > 0.5
                 ? "most were cut off, so allow more new tokens, or check the reward"
                 : "check the reward, or raise the temperature or the number of samples");
  }

 private:
  i64 streak_ = 0, next_ = 1;
};

class online_grpo_task final : public basic_task {
 public:
  online_grpo_task(const job_state& job, const decoder_handle& model, const grpo_options& options,
                   const reward_function& reward)
      : basic_task(model.home(),
                   {"reward", /*higher_is_better=*/true, /*evaluate_first=*/true,
                    text("prompts with ", options.generation.samples, " samples each")}),
        job_(job),
        model_(*model.core),
        options_(options),
        group_(static_cast<std::size_t>(options.generation.samples)),
        reward_(reward),
        passes_(model, options.generation.sampling.temperature) {
    passes_.keep_entropy();
  }

  void next_batch(task_batch& batch) override {
    passes_.unload();
    try {
      sample(batch);
    } catch (const not_finite& error) {
      if (batch.training) throw;
      throw failed_together(error.what());
    }
    if (!batch.training) return;
    make_rollouts(batch);
    passes_.load(batch, [&](const batch_rows& part, std::size_t i) {
      return rollouts_[part.indices[i]].advantage;
    });
    if (options_.beta != 0) job_.reference->during([&] { passes_.score(); });
  }

  array erased_loss(const task_batch& batch, const array& loss_scale,
                    const pipeline_options& options) override {
    // This very policy has sampled the tokens, so no ratio is ever clipped.
    return passes_.run(
        batch, loss_scale, options, [&](const any_floats& log_probs, const scored_batch& part) {
          return summed_grpo_loss(log_probs, detach(log_probs), part, {.beta = options_.beta});
        });
  }

  metric_list evaluate(const task_batch& /*batch*/) override { return {mean_reward()}; }

  metric_list metrics() override {
    metric spread{.name = "reward_std", .count = 0, .label = "std"};
    metric equal{.name = equal_rewards_key, .count = 0};
    for (std::size_t first = 0; first < rewards_.size(); first += group_) {
      const double deviation =
          group_statistics(std::span(rewards_).subspan(first, group_)).deviation;
      spread.sum += deviation;
      equal.sum += deviation == 0 ? 1 : 0;
      equal.count = ++spread.count;
    }
    metric cut{.name = "cut_share", .count = static_cast<double>(samples_.size()), .label = "cut"};
    for (const grpo_sample& each : samples_) cut.sum += each.stopped ? 0 : 1;
    return {mean_reward(), spread, equal, cut, passes_.entropy()};
  }

 private:
  metric mean_reward() const {
    metric reward{"reward", 0, 0};
    for (const double each : rewards_) {
      if (each == no_reward) continue;
      reward.sum += each;
      ++reward.count;
    }
    return reward;
  }

  /// A prompt and its completion, as a training sequence.
  struct rollout {
    std::vector<std::int32_t> ids, labels;
    float advantage;
    u64 dropout_seed;
  };

  /// Completes this rank's prompts, and has the completions rewarded. A prompt's seed is its
  /// position in the run, so its samples depend neither on the ranks nor on resuming.
  void sample(const task_batch& batch) {
    std::vector<token_row> prompts;
    std::vector<std::size_t> indices;
    seeds_.clear();
    samples_.clear();
    rewards_.clear();
    for (auto i = static_cast<std::size_t>(job_.launch.rank); i < batch.rows.rows.size();
         i += static_cast<std::size_t>(job_.launch.size)) {
      prompts.push_back(batch.rows.rows[i]);
      seeds_.push_back(batch.rows.dropout_seeds[i]);
      indices.push_back(batch.rows.indices[i]);
    }
    const gathered_model whole(model_.sharded);
    fail_together(home(), [&] {
      if (prompts.empty()) return;
      for (completion& each : completions_of(prompts))
        samples_.push_back({std::move(each), indices[samples_.size() / group_], batch.position});
      rewards_ = reward_(*batch.data, samples_);
      require(rewards_.size() == samples_.size(), "the reward function gave ", rewards_.size(),
              " rewards for ", samples_.size(), " completions");
      for (std::size_t i = 0; i < rewards_.size(); ++i) {
        if (!std::isfinite(rewards_[i]))
          fail(batch.data->origin(samples_[i].row), ": a completion has the reward ", rewards_[i]);
      }
    });
  }

  std::vector<completion> completions_of(const std::vector<token_row>& prompts) const try {
    return generate_with(model_, prompts, options_.generation, seeds_);
  } catch (const not_finite&) {
    throw not_finite("the logits are not finite; " + job_.remedy());
  }

  /// Replaces the batch's prompts by the rollouts, in micro-batches of equal numbers.
  void make_rollouts(task_batch& batch) {
    rollouts_.clear();
    i64 sampled = 0, trained = 0;
    const bool only_advantages = options_.beta == 0 && job_.router_loss() == 0;
    for (std::size_t first = 0; first < samples_.size(); first += group_) {
      const auto advantages = group_advantages(std::span(rewards_).subspan(first, group_));
      for (std::size_t i = 0; i < group_; ++i) {
        const std::vector<std::int32_t>& tokens = samples_[first + i].tokens;
        sampled += std::ssize(tokens);
        // Such a rollout has no gradient. One stays, so that every parameter gets a zero gradient.
        if (advantages[i] == 0 && only_advantages && !rollouts_.empty()) continue;
        const auto prompt = (*batch.data)[samples_[first + i].row].ids;
        rollout made{{prompt.begin(), prompt.end()},
                     std::vector(prompt.size(), ignored_label),
                     advantages[i],
                     seeds_[first / group_] * group_ + i};
        made.ids.insert(made.ids.end(), tokens.begin(), tokens.end());
        made.labels.insert(made.labels.end(), tokens.begin(), tokens.end());
        trained += std::ssize(made.ids);
        rollouts_.push_back(std::move(made));
      }
    }
    const std::vector<i64> sums =
        combined_over_ranks(home(), {sampled, trained}, collective_op::sum);
    batch.divisor = batch.tokens = batch.counted = sums[0];
    batch.trained_tokens = sums[1];

    const std::size_t parts = std::min(job_.micro_batches, rollouts_.size());
    batch.micro_batches.assign(parts, {});
    for (std::size_t p = 0, next = 0; p < parts; ++p) {
      batch_rows& part = batch.micro_batches[p];
      for (; next < rollouts_.size() * (p + 1) / parts; ++next) {
        part.rows.push_back({rollouts_[next].ids, rollouts_[next].labels});
        part.indices.push_back(next);
        if (job_.drops_out()) part.dropout_seeds.push_back(rollouts_[next].dropout_seed);
      }
    }
  }

  const job_state& job_;
  const decoder_core& model_;
  const grpo_options& options_;
  std::size_t group_;
  const reward_function& reward_;
  log_prob_passes passes_;

  // This rank's share of the current batch.
  std::vector<u64> seeds_;  ///< of each prompt
  std::vector<grpo_sample> samples_;
  std::vector<double> rewards_;
  std::vector<rollout> rollouts_;
};

/// Plans for the longest prompts with the longest completions.
class grpo_planner final : public job_planner {
 public:
  grpo_planner(const job_state& job, generation_options options) : options_(std::move(options)) {
    for (const token_dataset* data : {&job.data, job.evaluation ? &*job.evaluation : nullptr}) {
      for (std::size_t row = 0; data != nullptr && row < data->size(); ++row) {
        lengths_.push_back(std::ssize((*data)[row].ids));
        if (lengths_.back() <= longest_) continue;
        longest_ = lengths_.back();
        origin_ = data->origin(row);
      }
    }
  }

  model_cost costs(job_state& job, dtype type, device_kind kind, std::size_t devices) override {
    // Enough micro-batches to keep the devices busy, each of a few thousand tokens at most.
    const i64 sequences = job.examples_per_rank() * options_.samples;
    const i64 longest = longest_ + options_.new_tokens;
    const i64 wanted = larger(devices == 1 ? 1 : 2 * static_cast<i64>(devices),
                              divide_up(sequences, larger<i64>(4096 / longest, 1)));
    const i64 parts = smaller(sequences, job.options.micro_batches.value_or(wanted));
    const i64 each = divide_up(sequences, parts), tokens = each * longest;
    job.micro_batches = static_cast<std::size_t>(parts);
    job.attention = {longest, tokens};

    model_cost both = decoder_costs(job.weights, job.model,
                                    {.type = type,
                                     .kind = kind,
                                     .micro_batches = job.micro_batches,
                                     .tokens = tokens,
                                     .counted = each * options_.new_tokens,
                                     .longest = longest,
                                     .optimizer_shards = job.optimizer_shards(),
                                     .devices = devices,
                                     .eight_bit_moments = job.eight_bit_moments()});
    // The terms of the loss, and the rollouts' own tensors.
    both.head.scratch += static_cast<std::size_t>(64 * tokens);
    both.side_bytes += static_cast<std::size_t>(16 * tokens);
    // A trained head's gradient is made in a buffer of its own.
    if (both.head_shard)
      both.head_shard->scratch +=
          both.head_shard->gradients + static_cast<std::size_t>(64 * tokens);
    else if (const model_ends ends(job.weights, job.model); ends.trains_head)
      both.head.scratch += static_cast<std::size_t>(4 * ends.extents.elements());

    std::vector<i64> prompts = lengths_;
    std::sort(prompts.begin(), prompts.end(), std::greater<>());
    // An evaluation batch may be larger than the whole training data.
    const i64 most_prompts = divide_up(job.options.batch.size, job.launch.size);
    prompts.resize(std::min(prompts.size(), static_cast<std::size_t>(most_prompts)));
    decoder_options unsplit = job.model;
    unsplit.split_head = false;
    model_cost sampling =
        generation_costs(job.weights, unsplit, options_, {type, kind, devices, prompts});
    if (both.head_shard) {
      // Each shard has its logits or its term of a lookup, and these meet on one device.
      both.head_shard->scratch =
          std::max({both.head_shard->scratch, sampling.head.scratch, sampling.embedding.scratch});
      sampling.head.scratch *= 2;
      if (both.tied) sampling.embedding.scratch *= devices;
    }
    const auto join = [](part_cost& part, const part_cost& other) {
      part.cache = other.cache + part.gathered;  // sampling needs all weights at once
      part.scratch = std::max(part.scratch, other.scratch);
    };
    join(both.embedding, sampling.embedding);
    join(both.head, sampling.head);
    if (both.tower) join(*both.tower, {});
    join(both.each_device, sampling.each_device);
    for (std::size_t i = 0; i < both.blocks.size(); ++i) join(both.blocks[i], sampling.blocks[i]);
    // Sampling copies offloaded weights for every token, unless it has gathered them.
    const double copies = static_cast<double>(options_.new_tokens) / static_cast<double>(parts);
    for (part_cost& block : both.blocks) {
      if (block.gathered == 0)
        block.time += copies * both.copy_time * static_cast<double>(block.host_weights);
    }
    return both;
  }

  std::string advice(job_state& /*job*/, const std::vector<plan_device>& /*limited*/,
                     const std::vector<plan_device>& /*unlimited*/) override {
    return text("the plan is for ", options_.samples, " samples of ", options_.new_tokens,
                " new tokens after the longest prompt, which has ", longest_, " (", origin_, ")");
  }

 private:
  generation_options options_;
  std::vector<i64> lengths_;
  i64 longest_ = 0;
  std::string origin_;
};

inline void check_prompts_of(const token_dataset& rows, const decoder_config& model,
                             const generation_options& options) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!rows[i].document_starts.empty())
      fail<file_error>(rows.origin(i),
                       ": the sequence packs several documents, but a prompt is one");
    if (!rows[i].images.empty())
      fail<file_error>(rows.origin(i), ": the prompt has images, but GRPO samples only from text");
    const std::string problem = problem_with_prompt(std::ssize(rows[i].ids), model, options);
    if (!problem.empty()) fail<file_error>(rows.origin(i), ": ", problem);
  }
}

inline grpo_options checked_grpo(grpo_options grpo, const training_options& options) {
  const generation_options& sampled = grpo.generation;
  check_generation(sampled);
  require(sampled.samples >= 2 && sampled.sampling.temperature > 0 && sampled.new_tokens >= 1,
          "GRPO compares completions, so it needs at least 2 samples of a prompt, 1 new token, and "
          "a temperature above 0");
  require(!sampled.penalizes(),
          "GRPO must sample from the policy that it trains, so it takes no repetition penalty, "
          "banned tokens or min_new_tokens; take only stop_tokens_of from the model");
  require(grpo.beta >= 0 && std::isfinite(grpo.beta), "GRPO's beta is ", grpo.beta,
          ", but must be at least 0");
  require(options.batch.rows_an_example == 1 && options.mean == mean_over::tokens,
          "grpo_job: an example is one prompt, and the loss is the mean over all new tokens");
  return grpo;
}

/// Adds the settings that must match on resuming.
inline training_options with_grpo_settings(training_options options, const grpo_options& grpo) {
  const generation_options& sampled = grpo.generation;
  options.settings[sampling_key] =
      text("of ", sampled.samples, " samples of ", sampled.new_tokens, " new tokens (temperature ",
           sampled.sampling.temperature, ", top-k ", sampled.sampling.top_k, ", top-p ",
           sampled.sampling.top_p, ", seed ", sampled.seed, ", stop tokens ",
           nlohmann::json(sampled.stop_tokens).dump(), ")");
  options.settings["beta"] = text(grpo.beta);
  options.keep_reference = grpo.beta != 0;
  return options;
}

}  // namespace detail

BERTH_OUT_OF_LINE grpo_job::grpo_job(const model_weights& weights, const decoder_options& model,
                                     token_dataset prompts, grpo_options grpo,
                                     training_options options,
                                     std::optional<token_dataset> evaluation)
    : grpo_(detail::checked_grpo(std::move(grpo), options)),
      job_(weights, model, std::move(prompts),
           detail::with_grpo_settings(std::move(options), grpo_), std::move(evaluation)) {
  detail::job_state& job = detail::access::of(job_);
  detail::check_prompts_of(job.data, weights.config(), grpo_.generation);
  if (job.evaluation) detail::check_prompts_of(*job.evaluation, weights.config(), grpo_.generation);
  job.planner = std::make_unique<detail::grpo_planner>(job, grpo_.generation);
}

BERTH_OUT_OF_LINE int grpo_job::run(const decoder_handle& model, const reward_function& reward) {
  detail::require(reward != nullptr, "grpo_job: there is no reward function");
  detail::access::of(job_).options.observers.push_back(
      std::make_shared<detail::equal_rewards_warning>());
  detail::online_grpo_task task(detail::access::of(job_), model, grpo_, reward);
  return job_.run(model, task);
}

BERTH_OUT_OF_LINE std::vector<float> given_advantages(const token_dataset& data) {
  std::map<nlohmann::json, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < data.size(); ++i) {
    const nlohmann::json extras = data.extras(i);
    if (!extras.contains("group"))
      throw file_error(data.origin(i) + ": the completion has no group");
    groups[extras["group"]].push_back(i);
  }
  std::vector<float> advantages(data.size());
  for (const auto& [group, rows] : groups) {
    std::vector<double> rewards;
    for (const std::size_t row : rows) {
      const bool unjudged = data.extras(row).contains("reward") && !data.has(row, "reward");
      rewards.push_back(unjudged ? no_reward : data.number(row, "reward"));
    }
    const std::vector<float> own = group_advantages(rewards);
    for (std::size_t i = 0; i < rows.size(); ++i) advantages[rows[i]] = own[i];
  }
  return advantages;
}

BERTH_OUT_OF_LINE std::unique_ptr<basic_task> given_grpo_task(const training_job& job,
                                                              const decoder_handle& model,
                                                              const grpo_loss_options& options) {
  const detail::job_state& state = detail::access::of(job);
  detail::require(state.options.keep_reference, "given_grpo_task: the job needs keep_reference");
  return std::make_unique<detail::offline_grpo_task>(state, model, options);
}

}  // namespace berth
