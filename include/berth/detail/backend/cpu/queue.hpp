// An in-order queue of host work: the CPU's counterpart of a CUDA stream.
#pragma once

#include <berth/detail/backend/device.hpp>

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace berth::detail {

class work_queue {
 public:
  work_queue() = default;
  work_queue(const work_queue&) = delete;
  work_queue& operator=(const work_queue&) = delete;

  ~work_queue() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    arrived_.notify_one();
    if (worker_.joinable()) worker_.join();
  }

  /// Before the first task: `push` will run each task itself, and return a ticket that has passed.
  void make_synchronous() { synchronous_ = true; }

  /// Returns the task's ticket. Blocks only while the host is too far ahead.
  u64 push(std::function<void()> task) {
    if (synchronous_) {
      task();
      return 0;
    }
    std::unique_lock lock(mutex_);
    // Only the worker can make room, so a task that queues more must not wait for any.
    if (pushed_ - finished_ >= max_pending && std::this_thread::get_id() != worker_.get_id())
      wait_locked(lock, pushed_ - max_pending / 2);
    return append(lock, std::move(task));
  }

  /// Never blocks. For callers that hold a lock which a task takes when it frees a tensor.
  u64 push_at_once(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    return append(lock, std::move(task));
  }

  /// The ticket of the latest task.
  u64 latest() const {
    const std::scoped_lock lock(mutex_);
    return pushed_;
  }

  bool passed(u64 ticket) const {
    const std::scoped_lock lock(mutex_);
    return finished_ >= ticket;
  }

  void wait(u64 ticket) {
    std::unique_lock lock(mutex_);
    require(finished_ >= ticket || std::this_thread::get_id() != worker_.get_id(),
            "enqueue: queued work cannot wait for its own device");
    wait_locked(lock, ticket);
  }

  /// Throws the first exception that a task has thrown since the last call.
  void rethrow() {
    const std::scoped_lock lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  static constexpr u64 max_pending = 1 << 14;
  static constexpr u64 never = ~u64{0};

  u64 append(std::unique_lock<std::mutex>& lock, std::function<void()> task) {
    if (!worker_.joinable()) worker_ = std::thread([this] { work(); });
    tasks_.push_back(std::move(task));
    const u64 ticket = ++pushed_;
    lock.unlock();
    arrived_.notify_one();
    return ticket;
  }

  void wait_locked(std::unique_lock<std::mutex>& lock, u64 ticket) {
    while (finished_ < ticket) {
      wake_at_ = smaller(wake_at_, ticket);
      progressed_.wait(lock);
    }
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      arrived_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exception_ptr error;
      try {
        task();
      } catch (...) {
        error = std::current_exception();
      }
      task = nullptr;
      lock.lock();
      if (!error_) error_ = std::move(error);
      // Waking waiters after every task would take a core from the work they wait for.
      if (++finished_ >= wake_at_) {
        wake_at_ = never;
        progressed_.notify_all();
      }
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable arrived_, progressed_;
  std::deque<std::function<void()>> tasks_;
  u64 pushed_ = 0, finished_ = 0, wake_at_ = never;
  bool closing_ = false, synchronous_ = false;
  std::exception_ptr error_;
  std::thread worker_;
};

/// A point in a `work_queue`.
class cpu_event final : public event_state {
 public:
  cpu_event(work_queue& queue, u64 ticket, std::shared_ptr<double> time = nullptr)
      : event_state(&queue), queue_(&queue), ticket_(ticket), time_(std::move(time)) {}

  bool passed() const { return queue_->passed(ticket_); }
  void wait() const override { queue_->wait(ticket_); }

  double seconds() const override {
    wait();
    return *time_;
  }

 private:
  work_queue* queue_;
  u64 ticket_;
  std::shared_ptr<double> time_;
};

}  // namespace berth::detail
