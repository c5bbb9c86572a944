// When a GPU's launches would run, if one host thread submits them in the order in which the
// library does. The host takes no time, but a launch blocks it while that GPU's queue is full.
#pragma once

#include <berth/detail/backend/device.hpp>

#include <algorithm>
#include <array>
#include <queue>
#include <vector>

namespace ledger {

class launch_queue {
  using stream = berth::detail::stream_kind;

 public:
  /// NVIDIA does not document it.
  static constexpr std::size_t depth = 1024;

  /// The host's time in seconds, which all GPUs share. It never goes back.
  static inline double host_time = 0;

  void launch(stream target, double seconds) {
    if (unfinished_.size() == depth) {
      host_time = std::max(host_time, unfinished_.top());
      unfinished_.pop();
    }
    wait(target, host_time);
    unfinished_.push(ends_[index(target)] += seconds);
  }

  /// The stream's later work starts at `time` or after it.
  void wait(stream target, double time) { ends_[index(target)] = std::max(end_of(target), time); }

  /// When the stream's work so far is done.
  double end_of(stream target) const { return ends_[index(target)]; }

  /// Holds the host until all streams are done.
  void drain() const { host_time = std::max(host_time, std::ranges::max(ends_)); }

 private:
  static std::size_t index(stream target) { return static_cast<std::size_t>(target); }

  std::array<double, berth::detail::stream_count> ends_{};
  /// The end times of the launches that may still be queued, earliest first.
  std::priority_queue<double, std::vector<double>, std::greater<>> unfinished_;
};

}  // namespace ledger
