// The estimated times of a stage's forward and backward pass.
#pragma once

namespace berth::detail {

/// In any unit that all stages of a pipeline share.
struct pass_costs {
  double forward = 0, backward = 2 * forward;

  double of(bool backward_pass) const { return backward_pass ? backward : forward; }

  pass_costs& operator+=(const pass_costs& other) {
    forward += other.forward;
    backward += other.backward;
    return *this;
  }
};

}  // namespace berth::detail
