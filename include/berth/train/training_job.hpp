// A whole training run of a decoder, with any objective: split, on ranks, saved and resumed.
#pragma once

#include <berth/models/costs.hpp>
#include <berth/models/decoder.hpp>
#include <berth/train/detail/job_passes.hpp>
#include <berth/train/step.hpp>
#include <berth/train/training_options.hpp>

namespace berth {

/// Every rank makes a job, calls `plan`, loads the model with the options that gives, and calls
/// `run`. Only rank 0 prints and writes.
class training_job {
 public:
  /// Checks the settings, any save to resume, and that the outputs can be written. Loads no weight.
  /// The rows of `evaluation` are measured at the end, and every `evaluate_every` steps.
  training_job(const model_weights& weights, const decoder_options& model, token_dataset data,
               training_options options = {}, std::optional<token_dataset> evaluation = {});

  /// Splits the model over these devices, alike on all ranks, prints the plan, and enforces any
  /// `memory_limits`. Returns the options for the `decoder`, whose element type must be `type`.
  /// Throws `out_of_memory` if the model does not fit.
  template <Device... D>
  const decoder_options& plan(dtype type) {
    return plan_on({&detail::device_for<D>()...}, type);
  }

  /// Trains with `next_token_loss`. Returns the exit code: 0, or 128 plus the signal that has
  /// stopped the run. Throws if a loss, a gradient or a weight is not finite.
  template <class Family, class T, class First, class... Rest>
  int run(const decoder<Family, T, First, Rest...>& model) {
    return run_passes(model.parameters(), dtype_of<T>, detail::passes_of(model.make_pipeline()));
  }

  /// The same with `objective(hidden, head, batch)`, which returns the sum of a micro-batch's
  /// losses. The job averages and scales them.
  template <class Family, class T, class First, class... Rest, class Objective>
  int run(const decoder<Family, T, First, Rest...>& model, Objective objective) {
    return run_passes(model.parameters(), dtype_of<T>,
                      detail::passes_of(model.make_pipeline(averaged(std::move(objective)))));
  }

  /// The same on a `Batch` of your own, a struct with a `token_batch` as its member `tokens`. The
  /// job fills that, and `prepare(std::vector<Batch>&, const std::vector<batch_rows>&)` the rest,
  /// for all of this rank's micro-batches of a step or an evaluation.
  template <class Batch, class Family, class T, class First, class... Rest, class Objective,
            class Prepare>
  int run(const decoder<Family, T, First, Rest...>& model, Objective objective, Prepare prepare) {
    return run_passes(
        model.parameters(), dtype_of<T>,
        detail::passes_of(model.template make_pipeline<Batch>(averaged(std::move(objective))),
                          std::move(prepare)));
  }

  /// Calls `work` while the model is the reference policy: as the run has found it, also after
  /// resuming. It is for forward passes within `prepare`, and needs the option `keep_reference`.
  void with_reference(const std::function<void()>& work) const;

  /// The job's rows, to which the `indices` of a step's `batch_rows` refer.
  const token_dataset& data() const;

  /// The micro-batches on each rank, once there is a plan.
  std::size_t micro_batches() const;

  /// The most examples that a rank gets in a step.
  std::int64_t examples_a_rank() const;

  /// The largest micro-batch that any rank would meet in the rest of the run with these settings,
  /// evaluations included. `max_length` is 0, or a length to which the rows would be cut.
  decoder_workload workload(dtype type, device_kind kind, std::size_t micro_batches,
                            std::size_t max_length = 0);

 private:
  friend struct detail::access;

  detail::job_state& erased() const { return *state_; }

  const decoder_options& plan_on(const std::vector<detail::device*>& places, dtype type);

  int run_passes(const parameter_list& parameters, dtype type, const detail::job_passes& passes);

  std::shared_ptr<detail::job_state> state_;
};

/// What the run that has saved into `out` trains: its `lora`, or `full`. Nothing if there is no
/// save to resume.
std::optional<decoder_options> saved_model_options(const std::filesystem::path& out);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/training_job.inl>
#endif
