// Asynchronous input checks: a kernel records bad input, and the host reports it at its next wait.
#pragma once

#include <berth/detail/backend/fault.hpp>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

namespace berth::detail {

class device;

/// The next value of a process-wide logical clock.
BERTH_SHARED inline u64 next_moment() {
  static std::atomic<u64> count = 0;
  return ++count;
}

/// The result of one operation's input check on the device. It is open while its thread may still
/// queue work that reports to it, then closed, and settled once that work has finished.
class queued_check {
 public:
  queued_check(const device& place, fault& record, u64 thread)
      : place_(&place), thread_(thread), record_(&record) {}

  const device* place() const { return place_; }
  u64 thread() const { return thread_; }
  fault* record() const { return record_; }  ///< only for its own thread, while it is open

  void close() { closed_at_ = next_moment(); }
  void reopen() { closed_at_ = never; }
  bool closed_before(u64 moment) const { return closed_at_ < moment; }

  /// Records the exception of a user's queued host function. Only the first is kept.
  void fail_with(std::exception_ptr error) {
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = std::move(error);
  }

  /// Whether it has failed so far.
  bool failed() const {
    const std::scoped_lock lock(mutex_);
    return error_ || !message_.empty() || (record_ != nullptr && record_->is_raised());
  }

  /// Takes the result out of the fault record, and returns the cleared record for reuse.
  fault* settle() {
    const std::scoped_lock lock(mutex_);
    message_ = record_->message();
    *record_ = {};
    passed_ = message_.empty() && !error_;
    return std::exchange(record_, nullptr);
  }

  /// Detaches the check from a device that is being destroyed.
  void detach() {
    const std::scoped_lock lock(mutex_);
    record_ = nullptr;
    passed_ = true;
  }

  /// Whether the check may still have to be reported to `thread`.
  bool concerns(u64 thread) const {
    if (passed_) return false;
    const std::scoped_lock lock(mutex_);
    return std::find(reported_to_.begin(), reported_to_.end(), thread) == reported_to_.end();
  }

  bool reported() const {
    const std::scoped_lock lock(mutex_);
    return !reported_to_.empty();
  }

  /// The exception of a failed check. Marks it as reported to `thread`.
  std::exception_ptr report_to(u64 thread, const std::string& device_name) {
    const std::scoped_lock lock(mutex_);
    reported_to_.push_back(thread);
    if (error_) return error_;
    return std::make_exception_ptr(usage_error(
        text(record_ != nullptr ? record_->message() : message_, ", on ", device_name)));
  }

 private:
  static constexpr u64 never = ~u64{0};

  const device* place_;
  u64 thread_;
  std::atomic<u64> closed_at_ = never;
  std::atomic<bool> passed_ = false;
  mutable std::mutex mutex_;
  fault* record_;
  std::string message_;
  std::exception_ptr error_;
  std::vector<u64> reported_to_;
};

using check_list = std::vector<std::shared_ptr<queued_check>>;

/// One device's checks.
class device_checks {
 public:
  /// A thread's lineage may hold a check for longer than a short-lived device lasts.
  ~device_checks() {
    for (const auto& each : unsettled_) each->detach();
  }

  /// Opens a check, or returns null if all `records` are in use. Every call passes the same
  /// records.
  std::shared_ptr<queued_check> open(const device& place, std::span<fault> records, u64 thread) {
    const std::scoped_lock lock(mutex_);
    // Checks settle only at a host wait. If none comes, operations share a check.
    if (unsettled_.size() >= max_separate) {
      const auto own = std::find_if(unsettled_.rbegin(), unsettled_.rend(),
                                    [&](const auto& each) { return each->thread() == thread; });
      if (own != unsettled_.rend() && !(*own)->failed()) {
        (*own)->reopen();
        return *own;
      }
    }
    if (spare_.empty() && used_ < records.size()) spare_.push_back(&records[used_++]);
    if (spare_.empty()) return nullptr;
    unsettled_.push_back(std::make_shared<queued_check>(place, *spare_.back(), thread));
    spare_.pop_back();
    return unsettled_.back();
  }

  /// Settles the checks closed before `moment`, up to which the compute stream has finished.
  void settle(u64 moment) {
    const std::scoped_lock lock(mutex_);
    for (auto& each : unsettled_) {
      if (!each->closed_before(moment)) continue;
      spare_.push_back(each->settle());
      if (each->failed()) failed_.push_back(each);
      each = nullptr;
    }
    std::erase(unsettled_, nullptr);
    std::erase_if(failed_, [](const auto& each) { return each->reported(); });
  }

  /// The failed checks that have not been reported to any thread.
  check_list unreported() const {
    const std::scoped_lock lock(mutex_);
    check_list found;
    for (const check_list* list : {&failed_, &unsettled_}) {
      for (const auto& each : *list) {
        if (each->failed() && !each->reported()) found.push_back(each);
      }
    }
    return found;
  }

 private:
  static constexpr std::size_t max_separate = 64;

  mutable std::mutex mutex_;
  check_list unsettled_, failed_;
  std::vector<fault*> spare_;
  std::size_t used_ = 0;
};

}  // namespace berth::detail
