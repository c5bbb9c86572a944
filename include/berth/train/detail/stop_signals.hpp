// The observer that turns SIGINT, SIGTERM and SIGHUP into a request to save and stop.
#pragma once

#include <berth/train/observer.hpp>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>

namespace berth::detail {

/// Handles the signals from the start of the run until its own destruction.
class stop_signals final : public training_observer {
 public:
  stop_signals() = default;

  void on_start(const task_traits& /*task*/, i64 /*done*/, i64 /*total*/) override {
    if (std::exchange(installed_, true)) return;
    first_signal() = 0;
    for (std::size_t i = 0; i < handled.size(); ++i) {
      ::sigaction(handled[i], nullptr, &before_[i]);
      if (handled[i] == SIGHUP && before_[i].sa_handler == SIG_IGN) continue;  // under nohup
      // Ctrl-C also ends a `| tee`, and the run has yet to save. A file that cannot grow is to be
      // an error like a full disk.
      const bool ignored = handled[i] == SIGPIPE || handled[i] == SIGXFSZ;
      std::signal(handled[i], ignored ? SIG_IGN : ask_to_stop);
    }
  }
  stop_signals(const stop_signals&) = delete;
  stop_signals& operator=(const stop_signals&) = delete;
  ~stop_signals() override {
    if (!installed_) return;
    for (std::size_t i = 0; i < handled.size(); ++i) ::sigaction(handled[i], &before_[i], nullptr);
    first_signal() = 0;
  }

  std::optional<int> stop_request() const override {
    return received() == 0 ? std::nullopt : std::optional(128 + received());
  }

  /// 0 until a signal has come.
  static int received() { return first_signal(); }

 private:
  static constexpr std::array handled{SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ};

  BERTH_SHARED static std::atomic<int>& first_signal() {
    static std::atomic<int> number = 0;
    return number;
  }

  /// A launcher may repeat the signal at once; a person who repeats it later does not want to wait.
  static void ask_to_stop(int signal) {
    static std::atomic<std::time_t> first_time = 0;
    const std::time_t now = std::time(nullptr);
    int none = 0;
    if (first_signal().compare_exchange_strong(none, signal))
      first_time = now;
    else if (signal == SIGINT && now > first_time + 1)
      std::quick_exit(128 + signal);
  }

  std::array<struct sigaction, handled.size()> before_{};
  bool installed_ = false;
};

}  // namespace berth::detail
