// A whole training run of a decoder, on any task: split over devices and ranks, saved and resumed.
#pragma once

#include <berth/train/training_options.hpp>

namespace berth {

/// What `training_job::plan` would find on other GPUs.
struct job_forecast {
  split_plan plan;
  std::size_t micro_batches = 1;
  std::string advice{};  ///< if the plan does not fit: the settings with which it would
  /// The names of the settings that the planner has switched on, each after a space.
  std::string switched_on{};
};

/// Every rank makes a job, calls `plan`, loads the model with the options that gives, and calls
/// `run`. Only rank 0 prints and writes.
class training_job {
 public:
  /// Checks the settings, any checkpoint to resume, and that the outputs can be written. Loads no
  /// weight. `evaluation` is measured at the end, and every `evaluate_every` steps.
  BERTH_LAZY training_job(const model_weights& weights, const decoder_options& model,
                          token_dataset data, training_options options = {},
                          std::optional<token_dataset> evaluation = {});

  /// Splits the model over these devices, alike on all ranks, prints the plan, and enforces any
  /// `memory_limits`. Of the settings that are left open, it takes the fastest mix that fits.
  /// Returns the options for the `decoder`, whose element type must be `type`. If the model does
  /// not fit, it throws an `out_of_memory` that names settings with which it would.
  template <Device... D>
  const decoder_options& plan(dtype type) {
    return plan_on({&detail::device_for<D>()...}, type);
  }

  /// Plans for GPUs with so much memory each, which need not exist. It assumes that a CUDA context
  /// takes 512 MiB of that. It reads no tensor, so random weights of the same configuration do.
  BERTH_LAZY job_forecast forecast(const std::vector<std::size_t>& gpu_bytes, dtype type);

  /// Trains the model's parameters on `task`. Returns the exit code: 0, 128 plus the signal that
  /// has stopped the run, or an observer's. Throws if a loss, a gradient or a weight is not finite.
  BERTH_LAZY int run(const decoder_handle& model, basic_task& task);

  /// The same on `finetune_task`.
  BERTH_LAZY int run(const decoder_handle& model);

  /// The same with `objective(hidden, head, batch)`, which returns the sum of a micro-batch's
  /// losses. The job averages and scales them.
  template <class Family, class T, class First, class... Rest, class Objective>
    requires(!std::derived_from<Objective, basic_task>)
  int run(const decoder<Family, T, First, Rest...>& model, Objective objective) {
    return run<token_batch<First>>(model, std::move(objective), [](auto&, const auto&) {});
  }

  /// The same on a `Batch` of your own, a struct with a `token_batch` as its member `tokens`. The
  /// job fills that, and `prepare(std::vector<Batch>&, const std::vector<batch_rows>&)` the rest,
  /// for all of this rank's micro-batches of a step or an evaluation.
  template <class Batch, class Family, class T, class First, class... Rest, class Objective,
            class Prepare>
  int run(const decoder<Family, T, First, Rest...>& model, Objective objective, Prepare prepare) {
    detail::objective_task<Batch, First, Prepare> task(
        model.template make_pipeline<Batch>(averaged(std::move(objective))), std::move(prepare));
    return run(model, task);
  }

  /// Calls `work` while the model is the reference policy: as at the start of the run, also after
  /// resuming. It is for forward passes in `next_batch` or `prepare`, and needs `keep_reference`.
  BERTH_LAZY void with_reference(const std::function<void()>& work) const;

  /// The training data, to which the `indices` of a step's `batch_rows` refer.
  BERTH_LAZY const token_dataset& data() const;

 private:
  friend struct detail::access;

  detail::job_state& erased() const { return *state_; }

  BERTH_LAZY const decoder_options& plan_on(const std::vector<detail::device*>& places, dtype type);

  std::shared_ptr<detail::job_state> state_;
};

/// What the checkpoint in `out` trains: its `lora`, or `full`. Nothing if there is none to resume.
BERTH_LAZY std::optional<decoder_options> saved_model_options(const std::filesystem::path& out);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/training_job.inl>
#endif
