// Tracks which input checks a result depends on, so that a fault reaches any thread that reads it.
//
// A thread depends on the checks that it has queued, and on those of the memory that it has read.
// What it writes depends on all of them. This overestimates, but asks nothing of an operation
// except that it takes its pointers from arrays.
#pragma once

#include <berth/detail/backend/check.hpp>

namespace berth::detail {

/// The checks on which one launch's outputs depend. A launch takes its pointers and opens its check
/// in any order, so the writer updates the stamp until the launch is queued.
struct write_stamp {
  explicit write_stamp(u64 writer, std::shared_ptr<const check_list> first)
      : thread(writer), checks(std::move(first)) {}

  const u64 thread;
  std::mutex mutex;
  std::shared_ptr<const check_list> checks;
};

class lineage {
 public:
  /// The calling thread's lineage.
  BERTH_SHARED static lineage& current() {
    // A raw pointer, since static destructors may use tensors after thread-local destructors have
    // run.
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

  /// The stamp for memory that the next launch writes.
  const std::shared_ptr<write_stamp>& stamp() {
    if (!stamp_) stamp_ = std::make_shared<write_stamp>(thread_, checks_);
    return stamp_;
  }

  /// Ends the current stamp: its launch is queued, so later checks do not affect it.
  void launched() {
    stamp_ = nullptr;
    operand_devices::clear();
  }

  /// Takes on the checks of memory that this thread reads.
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

  /// Drops the checks that have passed or have been reported to this thread.
  void prune() {
    launched();
    if (!checks_->empty()) checks_ = std::make_shared<const check_list>(pending());
  }

 private:
  check_list pending() const {
    check_list kept = *checks_;
    std::erase_if(kept, [&](const auto& each) { return !each->concerns(thread_); });
    return kept;
  }

  void depend_on(const std::shared_ptr<queued_check>& check) {
    if (std::find(checks_->begin(), checks_->end(), check) != checks_->end()) return;
    check_list more = pending();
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
