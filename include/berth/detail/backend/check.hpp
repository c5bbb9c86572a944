// Queued work that may turn out to have had bad input, and a device's list of such work.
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

/// A number that is higher than all before it, on any thread.
BERTH_SHARED inline u64 next_moment() {
  static std::atomic<u64> count = 0;
  return ++count;
}

/// The outcome of one operation that only its device can judge. It is open while its thread may
/// still queue work that reports to it, then closed, and settled once that work is known to be
/// done.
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

  /// For the caller's own work, which throws where a kernel fills the record. The first stays.
  void fail_with(std::exception_ptr error) {
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = std::move(error);
  }

  /// Whether it has failed so far.
  bool failed() const {
    const std::scoped_lock lock(mutex_);
    return error_ || !message_.empty() || (record_ != nullptr && record_->is_raised());
  }

  /// Gives back its record, which is clear again.
  fault* settle() {
    const std::scoped_lock lock(mutex_);
    message_ = record_->message();
    *record_ = {};
    passed_ = message_.empty() && !error_;
    return std::exchange(record_, nullptr);
  }

  /// Its device is going away, with the record.
  void withdraw() {
    const std::scoped_lock lock(mutex_);
    record_ = nullptr;
    passed_ = true;
  }

  /// Whether `thread` may yet have to hear of it.
  bool concerns(u64 thread) const {
    if (passed_) return false;
    const std::scoped_lock lock(mutex_);
    return std::find(told_.begin(), told_.end(), thread) == told_.end();
  }

  bool reported() const {
    const std::scoped_lock lock(mutex_);
    return !told_.empty();
  }

  /// What a failed check has to say. `thread` does not hear it again.
  std::exception_ptr report_to(u64 thread, const std::string& device_name) {
    const std::scoped_lock lock(mutex_);
    told_.push_back(thread);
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
  std::vector<u64> told_;
};

using check_list = std::vector<std::shared_ptr<queued_check>>;

/// One device's checks.
class device_checks {
 public:
  /// A thread's lineage may hold a check for longer than a short-lived device lasts.
  ~device_checks() {
    for (const auto& each : unsettled_) each->withdraw();
  }

  /// Null if all `records`, which are the same at each call, are in use.
  std::shared_ptr<queued_check> open(const device& place, std::span<fault> records, u64 thread) {
    const std::scoped_lock lock(mutex_);
    // Nothing settles on a device that no thread waits for, so there operations come to share one.
    if (unsettled_.size() >= most_apart) {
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

  /// The compute queue has done all that was queued before `moment`.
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

  /// The failed checks of which no thread has heard.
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
  static constexpr std::size_t most_apart = 64;

  mutable std::mutex mutex_;
  check_list unsettled_, failed_;
  std::vector<fault*> spare_;
  std::size_t used_ = 0;
};

}  // namespace berth::detail
