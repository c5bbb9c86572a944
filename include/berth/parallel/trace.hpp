// A timeline of a pipeline's passes on each device.
#pragma once

#include <berth/detail/backend/device.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace berth {

/// How much of the traced time a device was busy.
struct device_share {
  std::string device;
  double busy = 0;  ///< from 0 to 1
};

namespace detail {
class pipeline_run;
}

/// Collects the passes of the pipeline runs that are given it. Times come from events in the
/// devices' streams, so collecting does not wait; reading does.
class trace {
 public:
  /// Without `keep_passes` it keeps only the totals, so that its memory does not grow.
  explicit trace(bool keep_passes = true) : keep_(keep_passes) {}

  /// Each device's share of the time from the start to the end of the runs, pauses between them
  /// left out.
  BERTH_LAZY std::vector<device_share> busy_shares();

  /// Writes a file for chrome://tracing or Perfetto, with a row for each device.
  BERTH_LAZY void save(const std::filesystem::path& path);

  /// Waits for the runs so far, and frees their events. A long job calls it after each step.
  BERTH_LAZY void settle();

 private:
  friend class detail::pipeline_run;

  struct pass {
    detail::device* place;
    std::string label;
    detail::event begin, end;
  };

  bool keep_;
  std::vector<std::vector<pass>> runs_;
  std::vector<device_share> rows_;  ///< `busy` in seconds
  double origin_ = 0, elapsed_ = 0;
  std::string passes_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/trace.inl>
#endif
