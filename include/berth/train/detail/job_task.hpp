// What differs between kinds of jobs. The functions are defined in training_job.inl.
#pragma once

#include <berth/parallel/plan.hpp>
#include <berth/train/batches.hpp>
#include <berth/train/detail/stepper.hpp>

namespace berth {
struct decoder_options;
}  // namespace berth

namespace berth::detail {

struct job_state;

/// A rank's part of a step, with the figures of the whole.
struct step_work {
  stepper::passes passes;
  i64 tokens = 0, counted = 0;  ///< those that measure its speed, and those that it learns from
  double reward = 0;
  i64 routed = tokens;  ///< all that its training passes take
  bool has_images = false;
};

struct job_task {
  device* home;
  std::function<step_work(const batch_rows& rows)> work_on;
  std::function<std::optional<double>()> evaluate;  ///< waits; nothing if a signal cuts it short
  std::string examples;                             ///< the words after a step's number of them
  bool rewarded = false;  ///< its measure is the mean reward, instead of the loss
  std::function<void(const batch_rows& rows)> expect{};  ///< optional: the step after this one

  std::string measure() const { return rewarded ? "reward" : "loss"; }
};

/// A failure that every rank throws at the same point, so that they can wait for the one that
/// saves.
struct BERTH_SHARED failed_together : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Splits a model of these costs over the devices, prints the plan, and enforces any limits.
const decoder_options& plan_job(job_state& job, const std::vector<device*>& places, dtype type,
                                model_cost costs);

/// Returns the exit code.
int run_job(job_state& job, const parameter_list& parameters, dtype type, const job_task& task);

}  // namespace berth::detail
