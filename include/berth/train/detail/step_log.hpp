// The observer that writes one JSON line per step.
#pragma once

#include <berth/train/detail/job_state.hpp>

#include <fstream>

namespace berth::detail {

/// Whatever it removes from an existing file is kept under another name.
class step_log final : public training_observer {
 public:
  explicit step_log(const job_state& job) : job_(job), path_(job.options.log) {}

  void on_start(const task_traits& task, i64 done, i64 /*total*/) override {
    evaluation_key_ = "eval_" + task.measure;
    if (file_.get() < 0 && !open_standard_stream()) {
      rewritable_ = !exists(path_) || is_regular_file(path_);
      if (rewritable_ && exists(path_) && is_symlink(path_)) path_ = canonical(path_);
      // A run that still writes that file goes on under its new name.
      if (rewritable_ && !job_.resumed && exists(path_) && file_size(path_) > 0)
        std::filesystem::rename(path_, earlier_name());
      open();
    }
    if (rewritable_ && job_.resumed) truncate_after(done);
  }

  /// A line that awaits an evaluation is written now and replaced later, so that a run killed in
  /// between has logged the step. A pipe gets only the complete line.
  void on_step(const step_report& report) override {
    flush();
    last_ = {{"step", report.step},
             {"loss", report.result.loss},
             {"grad_norm", report.result.gradient_norm},
             {"tokens", report.counted},
             {"learning_rate", report.learning_rate},
             {"epoch", report.epoch},
             {"tokens_per_second", static_cast<double>(report.tokens) / report.seconds}};
    add(report.metrics, "");
    last_start_.reset();
    pending_ = true;
    if (rewritable_ || !report.evaluation_due) flush();
  }

  void on_evaluation(i64 step, const metric_list& metrics) override {
    if (last_.is_null() && step > 0) return;  // the resumed run has logged elsewhere
    last_["step"] = step;
    add(metrics, "eval_");
    pending_ = true;
    flush();
  }

  void on_end() override { flush(); }

  bool has_evaluation() const override { return last_.contains(evaluation_key_); }

 private:
  void add(const metric_list& metrics, const std::string& prefix) {
    for (const metric& each : metrics) {
      auto& value = last_[prefix + each.name] = each.mean();
      if (each.integer) value = std::llround(each.mean());
    }
  }

  /// Writes the last line if it has changed, in place of any earlier version.
  void flush() {
    if (!std::exchange(pending_, false)) return;
    if (rewritable_ && !exists(path_)) {  // it was in a checkpoint folder that has been deleted
      require_writable(job_.options.names.log, path_);
      open();
    } else if (last_start_) {
      check(::ftruncate(file_.get(), *last_start_) == 0);
    }
    if (rewritable_) last_start_ = size();
    check(write_all(file_, last_.dump() + "\n"));
  }

  /// Keeps the lines up to step `done`, so that a resumed run's log reads like an unbroken one's.
  void truncate_after(i64 done) {
    last_ = nullptr;
    std::ifstream earlier(path_);
    off_t kept = 0;
    for (std::string line; std::getline(earlier, line) && !earlier.eof();
         kept += std::ssize(line) + 1) {
      const auto entry = nlohmann::ordered_json::parse(line, nullptr, false);
      if (entry.contains("step") && entry["step"] > done) break;
      last_ = entry.contains("step") && entry["step"] == done ? entry : nullptr;
      last_start_ = kept;
    }
    if (last_.is_null()) last_start_.reset();
    if (kept == size()) return;
    copy_file(path_, earlier_name());
    check(::ftruncate(file_.get(), kept) == 0);
  }

  /// Opening /dev/stdout again would write over the program's other output, if that is a file.
  bool open_standard_stream() {
    struct stat named{};
    if (::stat(path_.c_str(), &named) != 0) return false;
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      struct stat own{};
      if (::fstat(stream, &own) != 0 || own.st_dev != named.st_dev || own.st_ino != named.st_ino)
        continue;
      file_ = descriptor(::fcntl(stream, F_DUPFD_CLOEXEC, 0));
      return file_.get() >= 0;
    }
    return false;
  }

  void open() {
    file_ = descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    check(file_.get() >= 0);
  }

  off_t size() const { return ::lseek(file_.get(), 0, SEEK_END); }

  std::filesystem::path earlier_name() const {
    std::filesystem::path earlier = first_free(path_.native() + ".earlier-");
    job_.say("the log that was in ", path_, " is now in ", earlier, "\n");
    return earlier;
  }

  void check(bool succeeded) const {
    if (succeeded) return;
    const std::string reason = std::generic_category().message(errno);
    fail<file_error>(job_.options.names.log, ": cannot write ", path_, ": ", reason);
  }

  const job_state& job_;
  std::filesystem::path path_;
  bool rewritable_ = false;
  descriptor file_{-1};
  std::string evaluation_key_;
  nlohmann::ordered_json last_;      ///< the line of the latest step, or null
  std::optional<off_t> last_start_;  ///< its offset, if it is in a file that can be rewritten
  bool pending_ = false;             ///< it has changed since it was written
};

}  // namespace berth::detail
