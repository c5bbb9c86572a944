// Runs a built example as a user would.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>
#include <utility>

#include "support/test.hpp"

namespace testing {

using words = std::vector<std::string>;

inline words operator+(words first, const words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct outcome {
  int code;  ///< the exit code, or minus the signal
  std::string out, error;
};

class running_program {
 public:
  /// No file that it writes can grow beyond `largest_file`, which stands in for a full disk.
  explicit running_program(words command, rlim_t largest_file = RLIM_INFINITY) {
    std::vector<char*> arguments;
    for (std::string& word : command) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    const auto out = folder_.path() / "out";
    const auto error = folder_.path() / "error";
    process_ = fork();
    REQUIRE(process_ >= 0);
    if (process_ != 0) return;
    const rlimit limit{largest_file, largest_file};
    if (largest_file != RLIM_INFINITY) setrlimit(RLIMIT_FSIZE, &limit);
    dup2(open(out.c_str(), O_WRONLY | O_CREAT, 0600), STDOUT_FILENO);
    dup2(open(error.c_str(), O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    _exit(127);
  }
  running_program(const running_program&) = delete;
  running_program& operator=(const running_program&) = delete;
  ~running_program() {
    if (process_ > 0) stop(SIGKILL);
  }

  outcome wait() {
    int status = 0;
    waitpid(std::exchange(process_, 0), &status, 0);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
            contents_of(folder_.path() / "out"), contents_of(folder_.path() / "error")};
  }

  outcome stop(int signal) {
    kill(process_, signal);
    return wait();
  }

 private:
  scratch_folder folder_;
  pid_t process_ = 0;
};

/// The numbers in the lines "loss NUMBER".
inline std::vector<double> losses_in(const std::string& output) {
  std::vector<double> losses;
  std::istringstream lines(output);
  for (std::string word; lines >> word;) {
    if (word == "loss") lines >> losses.emplace_back();
  }
  return losses;
}

inline std::vector<double> losses_in(const outcome& result) {
  REQUIRE_MESSAGE(result.code == 0, result.error);
  return losses_in(result.out);
}

/// Checks for exit code 1 and a single line on standard error that has each of `mentioned` in it.
inline void check_refusal(const outcome& result, const words& mentioned) {
  INFO(result.error);
  CHECK(result.code == 1);
  CHECK(std::count(result.error.begin(), result.error.end(), '\n') == 1);
  check_mentions(result.error, mentioned);
}

}  // namespace testing
