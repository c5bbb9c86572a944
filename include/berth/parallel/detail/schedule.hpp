// The 1F1B pipeline schedule, and the order in which the host submits its work.
#pragma once

#include <berth/base/detail/config.hpp>

#include <vector>

namespace berth::detail {

/// The estimated times of a stage's forward and backward pass, in any unit that all stages share.
struct pass_costs {
  double forward = 0, backward = 2 * forward;

  double of(bool backward_pass) const { return backward_pass ? backward : forward; }

  pass_costs& operator+=(const pass_costs& other) {
    forward += other.forward;
    backward += other.backward;
    return *this;
  }
};

struct stage_estimate {
  const void* place;  ///< stages with the same value share a device
  pass_costs costs;
  bool collective = false;  ///< it takes all devices; only the last can, and with it the first
};

struct scheduled_pass {
  std::size_t stage, micro_batch;
  bool backward;
  double start, end;
};

/// 1F1B's limit on the micro-batches that a stage has between their forward and backward passes.
inline std::size_t max_in_flight(std::size_t stage, std::size_t stages) { return stages - stage; }

/// The same before a collective last stage, which `stages` does not count.
inline std::size_t max_in_flight_interlaced(std::size_t stage, std::size_t stages) {
  return 3 * (stages - 1 - stage) / 2 + 2;
}

/// 1F1B: each stage runs forward passes up to `max_in_flight`, and then one backward, one forward.
/// A stage that took a backward pass early would later leave its successors without work.
///
/// Stages that share a device are interleaved in whichever way ends sooner. A light tied head
/// should go first, as the last device waits for its gradient; a heavy one would then starve the
/// first stage.
///
/// The passes are in the order of their ends. That keeps each device's own order, puts each pass
/// after those it needs, and queues the copies into a device as their data becomes ready.
///
/// With a collective last stage the schedule is interlaced, and in the order of its rounds: between
/// two of that stage's turns, every other stage runs one forward and one backward pass.
BERTH_LAZY std::vector<scheduled_pass> schedule_1f1b(const std::vector<stage_estimate>& stages,
                                                     std::size_t micro_batches, bool with_backward);

/// A part of a stage, such as a block, after which the host can switch to another device.
struct step_estimate {
  pass_costs costs;
  std::size_t backward_pieces = 1;  ///< of equal cost; the host can switch after each
};

/// What the host submits at once: a step of a pass, or a piece of that.
struct submission {
  std::size_t stage, micro_batch;
  bool backward;
  std::size_t step;                  ///< counted in the forward direction
  std::size_t pieces_left;           ///< of the step, after this one
  bool first = false, last = false;  ///< of the pass
};

/// The order in which one host thread submits `passes`, where stage `s` consists of `steps[s]`.
///
/// A launch blocks the host while its GPU's launch queue is full, so submitting a whole pass at a
/// time would leave the other GPUs without work. The steps of all devices are merged by their
/// estimated times instead. A step counts at its midpoint, so it may be twice as long as the queue.
/// A pass's last one counts at its end, which keeps the copies in the schedule's order.
BERTH_LAZY std::vector<submission> submissions(
    const std::vector<scheduled_pass>& passes,
    const std::vector<std::vector<step_estimate>>& steps);

/// Turns an order for groups of micro-batches into one for the micro-batches. All of a group pass a
/// step before any goes on, so they share one fetch of its weights.
BERTH_LAZY std::vector<submission> in_groups(const std::vector<submission>& order,
                                             std::size_t group, std::size_t micro_batches);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/schedule.inl>
#endif
