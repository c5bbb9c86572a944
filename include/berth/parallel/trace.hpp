// When each device worked on what.
#pragma once

#include <berth/backend/device.hpp>
#include <berth/io/file.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace berth {

struct device_share {
  std::string device;
  double busy = 0;  ///< from 0 to 1
};

namespace detail {
class pipeline_run;
}

/// Collects the passes of the pipeline runs that are given it. Times are taken in the devices' own
/// queues, so collecting does not wait; reading does.
class trace {
 public:
  /// Without `keep_passes` it keeps only the totals, so that its memory does not grow.
  explicit trace(bool keep_passes = true) : keep_(keep_passes) {}

  /// Each device's share of the time from the start to the end of the runs, pauses between them
  /// left out.
  std::vector<device_share> busy_shares() {
    settle();
    std::vector<device_share> shares = rows_;
    for (device_share& share : shares) share.busy = elapsed_ > 0 ? share.busy / elapsed_ : 0;
    return shares;
  }

  /// Writes a file for chrome://tracing or Perfetto, with a row for each device.
  void save(const std::filesystem::path& path) {
    settle();
    detail::output_file file(path);
    file.write(
        "{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":0,\"name\":\"process_name\",\"args\":{\"name\":"
        "\"berth\"}}");
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      file.write(detail::text(",\n", R"({"ph":"M","pid":0,"tid":)", row,
                              R"(,"name":"thread_name","args":{"name":")", rows_[row].device,
                              "\"}}"));
    }
    file.write(passes_ + "\n]}\n");
    file.commit();
  }

  /// Waits for the runs so far, and lets go of their events. A long job calls it after each step.
  void settle() {
    for (const auto& run : std::exchange(runs_, {})) {
      double first = std::numeric_limits<double>::max();
      double last = 0;
      for (const pass& each : run) {
        const double begin = each.begin->seconds();
        const double end = each.end->seconds();
        if (origin_ == 0) origin_ = begin;
        first = std::min(first, begin);
        last = std::max(last, end);
        auto row = std::find_if(rows_.begin(), rows_.end(), [&](const auto& known) {
          return known.device == each.place->name();
        });
        if (row == rows_.end()) row = rows_.insert(row, {each.place->name()});
        row->busy += end - begin;
        if (!keep_) continue;
        const auto micro = [](double seconds) { return std::to_string(seconds * 1e6); };
        passes_ += detail::text(",\n", R"({"ph":"X","pid":0,"tid":)", row - rows_.begin(),
                                R"(,"name":")", each.label, R"(","ts":)", micro(begin - origin_),
                                R"(,"dur":)", micro(end - begin), "}");
      }
      elapsed_ += std::max(0.0, last - first);
    }
  }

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
