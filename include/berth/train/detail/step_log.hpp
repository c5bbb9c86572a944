// The file that gets a JSON line a step.
#pragma once

#include <berth/train/detail/job_state.hpp>

#include <fstream>

namespace berth::detail {

/// It does nothing unless this rank has a log to write. Whatever it takes out of a file that was
/// there is kept under another name.
class step_log {
 public:
  explicit step_log(const job_state& job)
      : job_(job), path_(job.launch.rank == 0 ? job.options.log : "") {
    if (path_.empty()) return;
    if (open_standard_stream()) return;
    rewritable_ = !exists(path_) || is_regular_file(path_);
    if (rewritable_ && exists(path_) && is_symlink(path_)) path_ = canonical(path_);
    // A run that still writes that file goes on under its new name.
    if (rewritable_ && !job.resumed && exists(path_) && file_size(path_) > 0)
      std::filesystem::rename(path_, earlier_name());
    open();
    if (job.resumed) go_back_to(job.first_step);
  }

  /// Keeps the lines up to step `done`, so that a resumed run's log reads like an unbroken one's.
  void go_back_to(i64 done) {
    if (!rewritable_) return;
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
    if (kept == size()) return;
    copy_file(path_, earlier_name());
    check(::ftruncate(file_.get(), kept) == 0);
  }

  /// Whether the line of the step that the run resumes from has this key.
  bool resumed_line_has(const std::string& key) const { return last_.contains(key); }

  /// Takes that line out of the file, to be written again. It is null if there is none.
  nlohmann::ordered_json take_resumed_line() {
    if (!last_.is_null()) check(::ftruncate(file_.get(), last_start_) == 0);
    return std::exchange(last_, nullptr);
  }

  void write(const nlohmann::ordered_json& entry) {
    if (path_.empty()) return;
    const auto draft = std::exchange(draft_start_, std::nullopt);
    if (rewritable_ && !exists(path_)) {  // it was in a save folder that has been deleted
      require_writable(job_.options.names.log, path_);
      open();
    } else if (draft) {
      check(::ftruncate(file_.get(), *draft) == 0);
    }
    check(write_all(file_, entry.dump() + "\n"));
  }

  /// The next `write` replaces this line. So a run that is killed between a save and the end of an
  /// evaluation has still logged the saved step. What cannot be rewritten gets only the later line.
  void write_draft(const nlohmann::ordered_json& entry) {
    if (!rewritable_ || !exists(path_)) return;
    const off_t start = size();
    write(entry);
    draft_start_ = start;
  }

 private:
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
  std::optional<off_t> draft_start_;
  nlohmann::ordered_json last_;
  off_t last_start_ = 0;
};

}  // namespace berth::detail
