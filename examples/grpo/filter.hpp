// Running a shell command from a text to a text.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <memory>
#include <string>
#include <system_error>
#include <thread>

namespace grpo {

/// A file without a name. Unlike with a pipe, a command may read and write in any order, or not at
/// all.
class spool {
 public:
  explicit spool(const std::string& text = "") : file_(std::tmpfile()) {
    if (!file_ || std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
        std::fflush(file_.get()) != 0 || lseek(descriptor(), 0, SEEK_SET) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot get a temporary file");
  }

  int descriptor() const { return fileno(file_.get()); }

  off_t size() const {
    struct stat status{};
    return fstat(descriptor(), &status) == 0 ? status.st_size : 0;
  }

  std::string text() const {
    std::string all(static_cast<std::size_t>(size()), '\0');
    if (pread(descriptor(), all.data(), all.size(), 0) != std::ssize(all))
      throw std::system_error(errno, std::generic_category(), "wrote what cannot be read");
    return all;
  }

 private:
  struct closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  std::unique_ptr<std::FILE, closer> file_;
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
  process_group() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot get a pipe");
    lifeline_ = ends[1];
    leader_ = start_shell("trap '' HUP INT TERM; read -r line; kill -s KILL 0", ends[0],
                          STDERR_FILENO, 0);
    close(ends[0]);
  }
  process_group(const process_group&) = delete;
  process_group& operator=(const process_group&) = delete;
  ~process_group() {
    kill(-leader_, SIGKILL);
    close(lifeline_);
    waitpid(leader_, nullptr, 0);
  }

  pid_t id() const { return leader_; }

 private:
  int lifeline_ = -1;
  pid_t leader_ = 0;
};

/// What the command writes when it reads `text`. An error's message follows the command's name.
inline std::string filtered(const process_group& group, const std::string& command,
                            const std::string& text, double seconds) {
  constexpr off_t most_output = 64 << 20;
  const spool input(text), output;
  const pid_t child = start_shell(command, input.descriptor(), output.descriptor(), group.id());
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(child, &status, WNOHANG)) == 0 && output.size() <= most_output &&
         std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (ended < 0) throw std::system_error(errno, std::generic_category(), "cannot be waited for");
  if (ended == 0) {
    kill(-group.id(), SIGKILL);
    kill(child, SIGKILL);  // it may have left the group
    waitpid(child, &status, 0);
  }
  if (output.size() > most_output) throw std::runtime_error("wrote more than 64 MiB");
  if (ended == 0) throw std::runtime_error("took longer than --reward-timeout allows");
  if (WIFSIGNALED(status))
    throw std::runtime_error("was ended by signal " + std::to_string(WTERMSIG(status)));
  if (WEXITSTATUS(status) != 0)
    throw std::runtime_error("exited with status " + std::to_string(WEXITSTATUS(status)));
  return output.text();
}

}  // namespace grpo
