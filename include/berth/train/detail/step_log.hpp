// The file that gets a JSON line a step.
#pragma once

#include <berth/train/detail/job_state.hpp>

#include <fstream>

namespace berth::detail {

/// It does nothing unless this rank has a log to write.
class step_log {
 public:
  /// The log of an earlier run in the same save folder gets another name.
  explicit step_log(const job_state& job)
      : path_(job.launch.rank == 0 ? job.options.log : ""), name_(job.options.names.log) {
    // A link may be /dev/stdout.
    if (job.found_earlier_run && is_regular_file(symlink_status(path_)) && file_size(path_) > 0) {
      const auto earlier = first_free(path_.native() + ".earlier-");
      std::filesystem::rename(path_, earlier);
      job.say("the log that was in ", path_, " is now in ", earlier, "\n");
    }
    go_back_to(job.first_step);
  }

  /// Keeps the lines up to step `done`, so that a resumed run's log reads like an unbroken one's.
  void go_back_to(i64 done) {
    if (path_.empty()) return;
    if (done > 0 && is_regular_file(path_)) {
      std::ifstream earlier(path_);
      std::uintmax_t kept = 0;
      for (std::string line; std::getline(earlier, line) && !earlier.eof();
           kept += line.size() + 1) {
        const auto entry = nlohmann::json::parse(line, nullptr, false);
        if (entry.contains("step") && entry["step"] > done) break;
      }
      resize_file(path_, kept);
    }
    open(done > 0 ? std::ios::app : std::ios::trunc);
  }

  void write(const nlohmann::ordered_json& entry) {
    if (path_.empty()) return;
    const auto draft = std::exchange(draft_start_, std::nullopt);
    if (!exists(path_)) {  // it was in a save folder that has been deleted
      require_writable(name_, path_);
      open(std::ios::app);
    } else if (draft) {
      resize_file(path_, *draft);
      open(std::ios::app);
    }
    file_ << entry.dump() + "\n" << std::flush;
    check();
  }

  /// The next `write` replaces this line. So a run that is killed between a save and the end of an
  /// evaluation has still logged the saved step. What cannot be rewritten gets only the later line.
  void write_draft(const nlohmann::ordered_json& entry) {
    if (!is_regular_file(symlink_status(path_))) return;
    const std::uintmax_t start = file_size(path_);
    write(entry);
    draft_start_ = start;
  }

 private:
  void open(std::ios::openmode mode) {
    file_ = std::ofstream(path_, mode);
    check();
  }

  void check() const {
    if (!file_)
      fail<file_error>(name_, ": cannot write ", path_, ": ",
                       std::generic_category().message(errno));
  }

  std::filesystem::path path_;
  std::string name_;
  std::ofstream file_;
  std::optional<std::uintmax_t> draft_start_;
};

}  // namespace berth::detail
