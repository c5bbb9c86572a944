// GRPO: the model learns to prefer the completions of a prompt that have the higher rewards.
#pragma once

#include <berth/models/generate.hpp>
#include <berth/train/grpo_loss.hpp>
#include <berth/train/reward.hpp>
#include <berth/train/training_job.hpp>

namespace berth {

struct grpo_options {
  /// A prompt's `samples` are its group, so there must be several, and a temperature above 0.
  generation_options generation{.samples = 8, .sampling = {.temperature = 1}, .batch = 64};
  /// The weight of the KL penalty. The reference policy is the model at the start of the run.
  float beta = 0;
};

/// A `training_job` for online GRPO. A step takes `batch.size` prompts over all ranks. Each rank
/// samples completions of its share, has them rewarded, and trains on them.
class grpo_job {
 public:
  /// The sequences are prompts, whose labels are not used. An evaluation measures the mean reward,
  /// also before the first step.
  BERTH_LAZY grpo_job(const model_weights& weights, const decoder_options& model,
                      token_dataset prompts, grpo_options grpo = {}, training_options options = {},
                      std::optional<token_dataset> evaluation = {});

  /// As `training_job::plan`, for the longest prompts with the longest completions. If the model
  /// does not fit, the `out_of_memory` names the longest prompt.
  template <Device... D>
  const decoder_options& plan(dtype type) {
    return job_.plan<D...>(type);
  }

  /// Returns the exit code, as `training_job::run` does. If `reward` throws on any rank, or gives
  /// something that is not finite, every rank throws the cause, and the last checkpoint stays as it
  /// is.
  BERTH_LAZY int run(const decoder_handle& model, const reward_function& reward);

  training_job& job() { return job_; }

 private:
  grpo_options grpo_;
  training_job job_;
};

/// The advantage of each given completion: its key `reward`, standardised within its key `group`.
/// A reward of null counts as `no_reward`. Throws a `file_error` that names a line without them.
BERTH_LAZY std::vector<float> given_advantages(const token_dataset& data);

/// Offline GRPO on the job's sequences, which are completions as `given_advantages` takes them. The
/// reference policy also stands for the one that sampled them, so the job needs `keep_reference`.
BERTH_LAZY std::unique_ptr<basic_task> given_grpo_task(const training_job& job,
                                                       const decoder_handle& model,
                                                       const grpo_loss_options& options = {});

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/grpo.inl>
#endif
