// A shell command that lives as long as a run, and exchanges lines with it.
#pragma once

#include <poll.h>

#include <cmath>

#include "process.hpp"

namespace examples {

/// An error's message follows the command's name. The program must ignore SIGPIPE.
class coprocess {
 public:
  /// With `replies`, its standard output is for `receive`; otherwise it is the program's. Each
  /// call may wait for `seconds`, which the flag `limit` sets, if any.
  coprocess(const std::string& command, bool replies, double seconds, std::string limit = "")
      : seconds_(seconds), limit_(std::move(limit)) {
    child_ = start_shell(command, input_.reading(), replies ? output_.writing() : STDOUT_FILENO,
                         group_.id());
    input_.close_reading();
    output_.close_writing();
    fcntl(input_.writing(), F_SETFL, O_NONBLOCK);
  }
  coprocess(const coprocess&) = delete;
  coprocess& operator=(const coprocess&) = delete;

  ~coprocess() {
    try {
      seconds_ = std::min(seconds_, 5.0);
      finish();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run's error comes first
    }
  }

  void send(const std::string& line) {
    const std::string all = line + '\n';
    const deadline end = after(seconds_);
    for (std::size_t done = 0; done < all.size();) {
      await(input_.writing(), POLLOUT, end);
      const ssize_t count = write(input_.writing(), all.data() + done, all.size() - done);
      if (count < 0 && errno != EAGAIN && errno != EINTR) fail_after_end();
      done += static_cast<std::size_t>(std::max<ssize_t>(count, 0));
    }
  }

  std::string receive() {
    const deadline end = after(seconds_);
    std::array<char, 1 << 14> block{};
    while (received_.find('\n') == std::string::npos) {
      await(output_.reading(), POLLIN, end);
      const ssize_t count = read(output_.reading(), block.data(), block.size());
      if (count == 0 || (count < 0 && errno != EINTR)) fail_after_end();
      received_.append(block.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
      if (std::ssize(received_) > most_output) throw std::runtime_error("wrote more than 64 MiB");
    }
    std::string line = received_.substr(0, received_.find('\n'));
    received_.erase(0, line.size() + 1);
    return line;
  }

  /// Closes its input, and waits for its end. Throws unless it has succeeded.
  void finish() {
    input_.close_writing();
    if (child_ == 0) return;
    const deadline end = after(seconds_);
    const auto status = wait_for(std::exchange(child_, 0), group_, [&] { return !is_past(end); });
    if (!status) throw too_slow();
    require_success(*status);
  }

 private:
  std::runtime_error too_slow() const {
    return std::runtime_error(
        "took longer than " +
        (limit_.empty() ? std::to_string(std::lround(seconds_)) + " s" : limit_ + " allows"));
  }

  void await(int descriptor, short event, deadline end) {
    for (pollfd one{descriptor, event, 0}; poll(&one, 1, 50) <= 0;) {
      if (!is_past(end)) continue;
      if (child_ != 0) wait_for(std::exchange(child_, 0), group_, [] { return false; });
      throw too_slow();
    }
  }

  [[noreturn]] void fail_after_end() {
    finish();
    throw std::runtime_error("ended before the run did");
  }

  double seconds_;
  std::string limit_, received_;
  process_group group_;
  pipe_ends input_, output_;
  pid_t child_ = 0;
};

}  // namespace examples
