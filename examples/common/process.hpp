// Starting shell commands that end with the program, and waiting for them.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

namespace examples {

/// The bytes of a command's output that are read at once.
inline constexpr off_t most_output = 64 << 20;

using deadline = std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>>;

inline deadline after(double seconds) {
  return std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
}

inline bool is_past(deadline end) { return std::chrono::steady_clock::now() >= end; }

class pipe_ends {
 public:
  pipe_ends() {
    if (pipe2(ends_.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot get a pipe");
  }
  pipe_ends(const pipe_ends&) = delete;
  pipe_ends& operator=(const pipe_ends&) = delete;
  ~pipe_ends() {
    close_reading();
    close_writing();
  }

  int reading() const { return ends_[0]; }
  int writing() const { return ends_[1]; }
  void close_reading() { close_once(ends_[0]); }
  void close_writing() { close_once(ends_[1]); }

 private:
  static void close_once(int& end) {
    if (end >= 0) close(std::exchange(end, -1));
  }

  std::array<int, 2> ends_{};
};

/// Starts the command in a process group: `group`, or with 0 a new one.
inline pid_t start_shell(std::string command, int input, int output, pid_t group) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setpgroup(&attributes, group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  std::string shell = "/bin/sh", flag = "-c";
  const std::array<char*, 4> words{shell.data(), flag.data(), command.data(), nullptr};
  pid_t child = 0;
  const int problem = posix_spawn(&child, words[0], &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (problem != 0) throw std::system_error(problem, std::generic_category(), "cannot start");
  return child;
}

/// Commands run apart from the program's group, so that Ctrl-C lets them finish the step. The
/// leader waits on a pipe, and kills the group when that closes: however the program has ended.
class process_group {
 public:
  process_group()
      : leader_(start_shell("trap '' HUP INT TERM; read -r line; kill -s KILL 0",
                            lifeline_.reading(), STDERR_FILENO, 0)) {
    lifeline_.close_reading();
  }
  process_group(const process_group&) = delete;
  process_group& operator=(const process_group&) = delete;
  ~process_group() {
    kill(-leader_, SIGKILL);
    lifeline_.close_writing();
    waitpid(leader_, nullptr, 0);
  }

  pid_t id() const { return leader_; }

 private:
  pipe_ends lifeline_;
  pid_t leader_;
};

/// The child's status, or nothing if `patient()` has turned false first. It is then killed, with
/// its group.
template <class Patient>
std::optional<int> wait_for(pid_t child, const process_group& group, Patient patient) {
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(child, &status, WNOHANG)) == 0 && patient())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (ended < 0) throw std::system_error(errno, std::generic_category(), "cannot be waited for");
  if (ended > 0) return status;
  kill(-group.id(), SIGKILL);
  kill(child, SIGKILL);  // it may have left the group
  waitpid(child, &status, 0);
  return {};
}

inline void require_success(int status) {
  if (WIFSIGNALED(status))
    throw std::runtime_error("was ended by signal " + std::to_string(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0)
    throw std::runtime_error("exited with status " + std::to_string(WEXITSTATUS(status)));
}

}  // namespace examples
