// Deadlines for calls that block inside MPI or NCCL, and for work that is queued on a GPU.
#pragma once

#include <berth/parallel/transport.hpp>

#include <chrono>
#include <condition_variable>
#include <thread>

namespace berth::detail {

/// Prints the reason and ends the job: a failed collective cannot be cancelled or recovered from.
template <class... Words>
[[noreturn]] void end_rank(int rank, const Words&... words) {
  std::fputs(text("berth: rank ", rank, " ends: ", words..., "\n").c_str(), stderr);
  end_job();
}

class countdown {
 public:
  explicit countdown(double seconds) : seconds_(seconds) {}

  double seconds() const { return seconds_; }
  double elapsed() const { return std::chrono::duration<double>(clock::now() - start_).count(); }
  bool expired() const { return elapsed() > seconds_; }

  friend std::string to_string(const countdown& limit) {
    return text("within the deadline of ", limit.seconds_,
                " s; a rank has died, stopped or is slower than BERTH_DEADLINE allows");
  }

 private:
  using clock = std::chrono::steady_clock;
  clock::time_point start_ = clock::now();
  double seconds_;
};

/// A thread that calls `check` twenty times a second, until this is destroyed.
class watchdog {
 public:
  explicit watchdog(std::function<void()> check)
      : thread_([this, check = std::move(check)] {
          std::unique_lock lock(mutex_);
          while (!wake_.wait_for(lock, std::chrono::milliseconds(50), [this] { return done_; }))
            check();
        }) {}

  /// Ends the process if this still exists after `seconds`.
  watchdog(int rank, std::string what, double seconds)
      : watchdog([rank, what = std::move(what), limit = countdown(seconds)] {
          if (limit.expired()) end_rank(rank, what, " did not finish ", limit);
        }) {}

  watchdog(const watchdog&) = delete;
  watchdog& operator=(const watchdog&) = delete;

  ~watchdog() {
    {
      const std::scoped_lock lock(mutex_);
      done_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool done_ = false;
  std::thread thread_;
};

}  // namespace berth::detail
