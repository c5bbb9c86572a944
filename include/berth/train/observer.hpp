// An observer is told of a `training_job`'s progress, and may stop it.
#pragma once

#include <berth/train/step.hpp>
#include <berth/train/task.hpp>

namespace berth {

/// A finished step. All counts are over all ranks.
struct step_report {
  std::int64_t step = 0;  ///< from 1
  step_result result{};
  metric_list metrics{};  ///< the task's
  double learning_rate = 0, epoch = 0, seconds = 0;
  std::int64_t tokens = 0, counted = 0;  ///< as in `task_batch`
  bool evaluation_due = false;           ///< one follows, unless the run stops first
};

/// The progress display, the log and the signal handling are observers. If a member throws after a
/// step, the job saves a checkpoint before it passes the error on.
class training_observer {
 public:
  virtual ~training_observer() = default;

  /// The run starts after `done` of `total` steps. It is called again if the run falls back to an
  /// earlier checkpoint.
  virtual void on_start(const task_traits& /*task*/, std::int64_t /*done*/,
                        std::int64_t /*total*/) {}

  /// The parameters still have the step's clipped gradients.
  virtual void on_step(const step_report& /*report*/) {}

  /// An evaluation of the weights after `step` steps has finished.
  virtual void on_evaluation(std::int64_t /*step*/, const metric_list& /*metrics*/) {}

  /// The run has finished or been stopped. It is not called after an error.
  virtual void on_end() {}

  /// An exit code from 0 to 255, to make all ranks save and stop. It is polled after each step and
  /// between the batches of an evaluation.
  virtual std::optional<int> stop_request() const { return {}; }

  /// Whether it has a record of the evaluation at the step that the run resumes from. If no
  /// observer has, the job repeats an evaluation that was due there.
  virtual bool has_evaluation() const { return false; }
};

}  // namespace berth
