// The settings of a `grpo_job`, besides those of any job.
#pragma once

#include <berth/models/generation_options.hpp>

namespace berth {

struct grpo_options {
  /// A prompt's `samples` are its group, so there must be several, and a temperature above 0.
  generation_options generation{.samples = 8, .sampling = {.temperature = 1}, .batch = 64};
  /// The weight of the distance from the reference policy, the model as the run has found it.
  float beta = 0;
};

}  // namespace berth
