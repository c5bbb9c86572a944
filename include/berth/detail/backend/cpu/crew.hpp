// The threads that help a CPU device's compute queue with one task at a time.
#pragma once

#include <berth/base/detail/config.hpp>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace berth::detail {

class crew {
 public:
  crew() = default;
  crew(const crew&) = delete;
  crew& operator=(const crew&) = delete;

  ~crew() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    posted_.notify_all();
    for (auto& helper : helpers_) helper.join();
  }

  /// Calls `body(part, worker)` for every part, on up to `threads` threads of which the caller is
  /// one. `worker` is below `threads`. `body` must not throw.
  void run(int threads, i64 parts, const std::function<void(i64, int)>& body) {
    job current{&body, parts, static_cast<int>(smaller<i64>(threads, parts))};
    if (current.threads > 1) {
      const std::scoped_lock lock(mutex_);
      while (static_cast<int>(helpers_.size()) + 1 < current.threads)
        helpers_.emplace_back([this] { help(); });
      job_ = &current;
      ++generation_;
      posted_.notify_all();
    }
    current.work(0);
    if (current.threads <= 1) return;
    spin_until([&] { return current.active == 0; });
    // A helper that has not woken yet finds no job, so nobody waits for it.
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    left_.wait(lock, [&] { return current.active == 0; });
  }

 private:
  struct job {
    const std::function<void(i64, int)>* body;
    i64 parts;
    int threads;
    int joined = 1;
    std::atomic<i64> next{0};
    std::atomic<int> active{0};

    void work(int worker) {
      for (i64 part = next++; part < parts; part = next++) (*body)(part, worker);
    }
  };

  /// Kernels follow each other faster than a sleeping thread wakes.
  template <class Condition>
  static void spin_until(Condition done) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }

  void help() {
    for (u64 seen = 0;;) {
      spin_until([&] { return generation_ != seen; });
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return closing_ || generation_ != seen; });
      if (closing_) return;
      seen = generation_;
      job* current = job_;
      if (current == nullptr || current->joined == current->threads) continue;
      const int worker = current->joined++;
      ++current->active;
      lock.unlock();
      current->work(worker);
      lock.lock();
      if (--current->active == 0) left_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, left_;
  job* job_ = nullptr;
  std::atomic<u64> generation_{0};
  bool closing_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace berth::detail
