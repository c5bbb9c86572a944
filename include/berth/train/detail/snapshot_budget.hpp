// When to copy a step's save into host memory, so that a signal need not wait for the next step.
#pragma once

#include <berth/nn/parameter.hpp>

namespace berth::detail {

/// Snapshots may take 2% of the steps' time, and 1 GiB of host memory.
class snapshot_budget {
 public:
  explicit snapshot_budget(const parameter_list& parameters) {
    // The result, the float32 weights, two moments, and any reference policy.
    for (const parameter& each : parameters)
      bytes_ += 20 * static_cast<double>(each.shape().elements());
  }

  /// Counts a step, and tells whether to take a snapshot after it. A short one is soon finished.
  bool allows_after(double step_seconds) {
    constexpr double short_step = 0.5, share = 0.02, bytes_per_second = 4e9;
    seconds_left_ += share * step_seconds;
    return step_seconds > short_step && bytes_ <= 0x1p30 &&
           bytes_ / bytes_per_second <= seconds_left_;
  }

  void spend(double seconds) { seconds_left_ -= seconds; }

 private:
  double bytes_ = 0, seconds_left_ = 0;
};

}  // namespace berth::detail
