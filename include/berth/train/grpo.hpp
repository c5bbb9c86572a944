// A whole run of GRPO: the model completes prompts, and learns to prefer its better completions.
#pragma once

#include <berth/models/generate.hpp>
#include <berth/train/detail/rollout.hpp>
#include <berth/train/grpo_options.hpp>
#include <berth/train/reward.hpp>
#include <berth/train/training_job.hpp>

namespace berth {

/// It is used like a `training_job`, and splits, saves and resumes as that does. A step takes
/// `batch.size` prompts over all ranks. Each rank completes its share, and has those rewarded.
class grpo_job {
 public:
  /// The rows are prompts, whose labels are not used. An evaluation measures the mean reward, also
  /// before the first step.
  grpo_job(const model_weights& weights, const decoder_options& model, token_dataset prompts,
           grpo_options grpo = {}, training_options options = {},
           std::optional<token_dataset> evaluation = {});

  /// As `training_job::plan`, for the longest prompts with the longest completions. If the model
  /// does not fit, the `out_of_memory` names the longest prompt.
  template <Device... D>
  const decoder_options& plan(dtype type) {
    return plan_on({&detail::device_for<D>()...}, type);
  }

  /// Returns the exit code, as `training_job::run` does. If `reward` throws on any rank, or gives
  /// something that is not finite, every rank throws the cause, and the last save stays as it is.
  template <class Family, class T, class... D>
  int run(const decoder<Family, T, D...>& model, const reward_function& reward) {
    const detail::stage_site sites[] = {
        {&detail::device_for<D>, &detail::fetch_tokens<detail::rollout, D>}...};
    return run_on(detail::access::of(model), dtype_of<T>, sites, reward);
  }

 private:
  const decoder_options& plan_on(const std::vector<detail::device*>& places, dtype type);

  int run_on(const std::shared_ptr<const detail::decoder_core>& model, dtype type,
             std::span<const detail::stage_site> sites, const reward_function& reward);

  grpo_options grpo_;
  training_job job_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/grpo.inl>
#endif
