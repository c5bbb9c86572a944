// Which checks a thread's results rest on, so that a fault reaches whoever reads one of them.
//
// A thread depends on the checks that it has queued, and on those of the memory that it has read.
// What it writes depends on all of these. That is more than the operands' checks alone, but it
// needs nothing of an operation except that it takes its pointers from the arrays.
#pragma once

#include <berth/detail/backend/check.hpp>

namespace berth::detail {

/// What the memory that one launch writes depends on. A launch takes its pointers and opens its
/// check in any order, so the writer keeps this up to date until the launch is queued.
struct write_stamp {
  explicit write_stamp(u64 writer, std::shared_ptr<const check_list> first)
      : thread(writer), checks(std::move(first)) {}

  const u64 thread;
  std::mutex mutex;
  std::shared_ptr<const check_list> checks;
};

class lineage {
 public:
  /// This thread's.
  BERTH_SHARED static lineage& current() {
    // A plain pointer, since static destructors may use tensors after those of the thread have run.
    thread_local lineage* own = nullptr;
    struct at_thread_exit {
      ~at_thread_exit() {
        own->close_check();
        delete std::exchange(own, nullptr);
      }
    };
    if (own == nullptr) {
      own = new lineage;
      thread_local const at_thread_exit cleanup;
    }
    return *own;
  }

  u64 thread() const { return thread_; }
  const check_list& checks() const { return *checks_; }

  /// For memory that the next launch writes.
  const std::shared_ptr<write_stamp>& stamp() {
    if (!stamp_) stamp_ = std::make_shared<write_stamp>(thread_, checks_);
    return stamp_;
  }

  /// The work that writes the stamped memory is queued, and later checks do not bear on it.
  void launched() {
    stamp_ = nullptr;
    operand_devices::clear();
  }

  /// This thread reads memory that has `written` as its stamp.
  void inherit(write_stamp& written) {
    if (written.thread == thread_) return;
    std::unique_lock lock(written.mutex);
    const auto theirs = written.checks;
    lock.unlock();
    for (const auto& each : *theirs) {
      if (each->concerns(thread_)) depend_on(each);
    }
  }

  void open_check(std::shared_ptr<queued_check> check) {
    depend_on(check);
    open_ = std::move(check);
  }

  void close_check() {
    if (open_) std::exchange(open_, nullptr)->close();
  }

  /// Leaves out the checks that have passed, and those of which this thread has heard.
  void prune() {
    launched();
    if (!checks_->empty()) checks_ = std::make_shared<const check_list>(still_of_concern());
  }

 private:
  check_list still_of_concern() const {
    check_list kept = *checks_;
    std::erase_if(kept, [&](const auto& each) { return !each->concerns(thread_); });
    return kept;
  }

  void depend_on(const std::shared_ptr<queued_check>& check) {
    if (std::find(checks_->begin(), checks_->end(), check) != checks_->end()) return;
    check_list more = still_of_concern();
    more.push_back(check);
    checks_ = std::make_shared<const check_list>(std::move(more));
    if (!stamp_) return;
    const std::scoped_lock lock(stamp_->mutex);
    stamp_->checks = checks_;
  }

  u64 thread_ = next_moment();
  std::shared_ptr<const check_list> checks_ = std::make_shared<const check_list>();
  std::shared_ptr<write_stamp> stamp_;
  std::shared_ptr<queued_check> open_;
};

}  // namespace berth::detail
