// A CPU device's thread pool, which runs one parallel loop at a time, and per-thread scratch.
#pragma once

#include <berth/base/detail/config.hpp>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <cstddef>

namespace berth::detail {

/// Decoding posts a job every few microseconds, so a job starts and ends on atomics alone. The
/// mutex only lets an idle thread sleep.
class thread_pool {
 public:
  thread_pool() = default;
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;

  ~thread_pool() {
    closing_ = true;
    ++generation_;
    posted_.wake();
    for (auto& thread : workers_) thread.join();
  }

  /// Calls `body(part, worker)` for every part, on up to `threads` threads of which the caller is
  /// one. `worker` is below `threads`. Rethrows the first exception of a part.
  void run(int threads, i64 parts, const std::function<void(i64, int)>& body) {
    threads = static_cast<int>(smaller<i64>(threads, parts));
    if (threads <= 1) {
      for (i64 part = 0; part < parts; ++part) body(part, 0);
      return;
    }
    for (int worker = static_cast<int>(workers_.size()) + 1; worker < threads; ++worker)
      workers_.emplace_back([this, worker] { serve(worker); });
    job current{&body, parts, threads};
    job_ = &current;
    ++generation_;
    posted_.wake();
    current.work(0);
    // A worker that has not woken yet finds no job, so nobody waits for it.
    job_ = nullptr;
    left_.wait([this] { return active_ == 0; });
    if (current.error) std::rethrow_exception(current.error);
  }

 private:
  struct job {
    const std::function<void(i64, int)>* body;
    i64 parts;
    int threads;
    std::atomic<i64> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};

    void work(int worker) try {
      for (i64 part = next++; part < parts; part = next++) (*body)(part, worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };

  /// Waits for a condition on atomics: by spinning at first, since kernels follow each other faster
  /// than a sleeping thread wakes.
  class signal {
   public:
    template <class Condition>
    void wait(Condition done) {
      if (done()) return;
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
      do {
        for (int spin = 0; spin < 64; ++spin) {
          if (done()) return;
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
          __builtin_ia32_pause();
#endif
        }
        std::this_thread::yield();  // the host thread may need this core to queue more work
      } while (std::chrono::steady_clock::now() < deadline);
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, done);
      --sleepers_;
    }

    /// Call after changing the condition. A waiter counts itself before testing, so no wakeup is
    /// lost.
    void wake() {
      if (sleepers_ == 0) return;
      const std::scoped_lock lock(mutex_);
      changed_.notify_all();
    }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  void serve(int worker) {
    for (u64 seen = 0;;) {
      posted_.wait([&] { return generation_ != seen; });
      seen = generation_;
      if (closing_) return;
      // Count this thread before reading `job_`, so that `run` waits while the job is in use.
      ++active_;
      if (job* current = job_; current != nullptr && worker < current->threads)
        current->work(worker);
      if (--active_ == 0) left_.wake();
    }
  }

  signal posted_, left_;
  std::atomic<job*> job_{nullptr};
  std::atomic<u64> generation_{0};
  std::atomic<int> active_{0};
  std::atomic<bool> closing_{false};
  std::vector<std::thread> workers_;
};

/// At least `bytes` of uninitialized, cache-aligned memory. It is valid until this thread asks
/// again with the same `User`, and is freed when the thread ends.
template <class User>
std::byte* thread_scratch(i64 bytes) {
  struct alignas(64) line {
    std::byte bytes[64];
  };
  thread_local std::vector<line> lines;
  const auto count = static_cast<std::size_t>(divide_up(bytes, sizeof(line)));
  if (lines.size() < count) lines = std::vector<line>(count);
  return reinterpret_cast<std::byte*>(lines.data());
}

}  // namespace berth::detail
