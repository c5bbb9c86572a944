// Knowledge distillation: a student learns a frozen teacher's distribution of each next token.
#pragma once

#include <berth/train/training_job.hpp>

namespace berth {

/// As in `divergence_options`.
struct distillation_options {
  float beta = 0, temperature = 1, cross_entropy_share = 0;
};

/// A model that is only run forward. Its own adapter, or `adapter`, is part of it.
struct teacher_model {
  model_weights weights;
  std::optional<peft_adapter> adapter{};
};

namespace detail {
struct teacher_plan;
}

/// A `training_job` on `linear_divergence`. The teacher runs a batch ahead of the student, so on
/// devices of their own both work at once. Its head is copied once to the student's, and then only
/// its hidden states cross. Call `plan_teacher`, then `student().plan`, load the student, and
/// `run`.
class distillation_job {
 public:
  /// As `training_job`'s. Throws if the vocabularies differ, or if the data has images.
  BERTH_LAZY distillation_job(const model_weights& weights, const decoder_options& model,
                              teacher_model teacher, token_dataset data,
                              distillation_options distillation = {}, training_options options = {},
                              std::optional<token_dataset> evaluation = {});

  /// Splits the teacher over these devices, which may be the student's, and prints its plan. Throws
  /// `out_of_memory` if it does not fit.
  template <Device... D>
  void plan_teacher(dtype type) {
    plan_on({{&detail::device_for<D>, &detail::fetch_tokens<detail::any_tokens, D>}...}, type);
  }

  /// The same for `count` tags from `gpu<first>` or `cpu<first>` on, all below 16. Without a
  /// `type`, it takes their `default_type`.
  BERTH_LAZY void plan_teacher(device_kind kind, int first, int count, std::optional<dtype> type);

  training_job& student() { return job_; }

  /// Loads the teacher, and trains. Returns the exit code.
  BERTH_LAZY int run(const decoder_handle& student);

 private:
  BERTH_LAZY void plan_on(std::vector<detail::stage_site> sites, dtype type);

  distillation_options options_;
  std::shared_ptr<detail::teacher_plan> teacher_;
  training_job job_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/distillation.inl>
#endif
