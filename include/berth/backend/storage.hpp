// A block of one device's memory, and the copies that are in flight to or from it.
#pragma once

#include <berth/backend/device.hpp>

#include <atomic>

namespace berth::detail {

/// Work on the compute queue needs no bookkeeping, as that queue is in order. Work on any other
/// queue leaves an event here, and only the next user that conflicts with it waits.
class storage {
 public:
  storage(device& owner, std::size_t bytes, lane first_user)
      : owner_(&owner),
        data_(owner.allocate(std::max<std::size_t>(bytes, 1), first_user)),
        bytes_(std::max<std::size_t>(bytes, 1)) {}

  /// The caller's memory.
  storage(device& owner, void* data) : owner_(&owner), data_(data) {}

  storage(const storage&) = delete;
  storage& operator=(const storage&) = delete;

  ~storage() {
    try {
      if (writer_) readers_.push_back(writer_);
      if (!borrowed()) {
        owner_->deallocate(data_, bytes_, readers_);
        return;
      }
      for (const event& user : readers_) owner_->wait(lane::compute, user);
      // Host memory is freed in no queue's order, and may go as soon as the last tensor has.
      if (owner_->is_cpu()) owner_->record()->wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device reports at its next wait
    }
  }

  device& owner() const { return *owner_; }
  bool borrowed() const { return bytes_ == 0; }
  std::size_t bytes() const { return bytes_; }

  /// Counts writes, so that autograd notices when a value that it saved has changed.
  u64 version() const { return version_; }

  /// The address, for work that is about to be queued on the compute queue.
  void* for_reading() {
    const std::scoped_lock lock(mutex_);
    if (writer_) owner_->wait(lane::compute, writer_);
    writer_ = nullptr;
    return data_;
  }

  void* for_writing() {
    for_reading();
    const std::scoped_lock lock(mutex_);
    for (const event& reader : readers_) owner_->wait(lane::compute, reader);
    readers_.clear();
    ++version_;
    return data_;
  }

  /// The address without any ordering, and the means to add it.
  void* address() const { return data_; }

  void written_until(event done) {
    const std::scoped_lock lock(mutex_);
    writer_ = std::move(done);
  }

  void read_until(event done) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(readers_,
                  [&](const event& earlier) { return earlier->queue() == done->queue(); });
    readers_.push_back(std::move(done));
  }

 private:
  device* owner_;
  void* data_;
  std::size_t bytes_ = 0;
  std::atomic<u64> version_ = 0;
  std::mutex mutex_;
  event writer_;
  std::vector<event> readers_;
};

}  // namespace berth::detail
