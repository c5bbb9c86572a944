// Learning-rate schedules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace berth {

/// How the learning rate falls after the warm-up.
enum class decay : std::uint8_t { constant, linear, cosine };

/// As in transformers: a linear warm-up from 0, then a decay that reaches 0 after the last step.
struct rate_schedule {
  double peak = 1e-3;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  berth::decay decay = decay::constant;

  /// The rate for the step that follows `done` steps.
  double operator()(std::int64_t done) const {
    if (done < warmup_steps)
      return peak * static_cast<double>(done) / static_cast<double>(warmup_steps);
    if (decay == decay::constant) return peak;
    const auto span = static_cast<double>(std::max<std::int64_t>(1, total_steps - warmup_steps));
    const double progress = std::min(1.0, static_cast<double>(done - warmup_steps) / span);
    return peak * (decay == decay::linear ? 1 - progress
                                          : (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
};

}  // namespace berth
