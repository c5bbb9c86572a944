// What a training step is told, and what it tells.
#pragma once

#include <berth/optim/adamw.hpp>

namespace berth {

/// The settings of a `training_step`.
struct step_options {
  adamw_options optimizer{};
  float clip = 1;           ///< the largest norm of the gradients, or 0 for no clipping
  bool scale_loss = false;  ///< for f16, whose gradients would otherwise underflow
};

/// What a step has measured. It is the same on every rank.
struct step_result {
  double loss = 0;           ///< summed over micro-batches and ranks
  double gradient_norm = 0;  ///< before clipping
  /// Whether both are finite. Otherwise the weights and the optimizer are as they were.
  bool finite = false;
  /// Only the scaled gradients were not finite, and the loss scale has been lowered.
  bool overflowed = false;
};

}  // namespace berth
