// A block of one device's memory, and the copies that are in flight to or from it.
#pragma once

#include <berth/detail/backend/device.hpp>
#include <berth/detail/backend/pass.hpp>

#include <atomic>

namespace berth::detail {

/// Work on the compute stream needs no bookkeeping, as that stream is in order. Work on any other
/// stream leaves an event here, and only the next user that conflicts with it waits.
class storage {
 public:
  storage(device& owner, std::size_t bytes, stream_kind first_user)
      : owner_(&owner),
        shared_owner_(owner.weak_from_this().lock()),
        block_(owner.allocate(std::max<std::size_t>(bytes, 1), first_user)) {}

  /// The caller's memory.
  storage(device& owner, void* data) : owner_(&owner), block_{data} {}

  storage(const storage&) = delete;
  storage& operator=(const storage&) = delete;

  ~storage() {
    if (owner_->inherited()) return;  // the parent process has the streams, and frees its own copy
    try {
      if (writer_) readers_.push_back(writer_);
      if (!borrowed()) {
        if (!evicted()) free(readers_);
        return;
      }
      for (const event& user : readers_) owner_->wait(stream_kind::compute, user);
      // Host memory is freed in no stream's order, and may go as soon as the last tensor has.
      if (owner_->backend().host_memory) owner_->record()->wait();
      if (hand_back_) hand_back_();
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device reports at its next wait
    }
  }

  device& owner() const { return *owner_; }
  std::size_t bytes() const { return block_.bytes; }  ///< 0 if it is borrowed
  bool borrowed() const { return block_.bytes == 0; }
  bool evicted() const { return block_.data == nullptr && !borrowed(); }
  bool read_only() const { return read_only_; }

  /// The terms on which another library lends its memory. Set before anything else sees this.
  void set_loan(bool read_only, std::function<void()> hand_back) noexcept {
    read_only_ = read_only;
    hand_back_ = std::move(hand_back);
  }

  /// Counts writes, so that autograd notices when a value that it saved has changed.
  u64 writes() const { return writes_; }

  /// Also counts how often scratch was restored, which loses what passes had written there.
  u64 version() const { return writes_ + restores_; }

  /// Higher for later memory, and never the same for two.
  u64 serial() const { return serial_; }

  /// See `memory_watch`.
  bool is_scratch() const { return scratch_; }
  void mark_scratch() { scratch_ = true; }

  /// Set while this is a replicated tensor's copy that follows the first one; see `replicas`.
  std::atomic<bool> follower = false;

  /// The address, for work that is about to be queued on the compute stream.
  void* for_reading() {
    owner_->require_own_process();
    const std::scoped_lock lock(mutex_);
    require(!evicted(), "tensor: it is a weight that its block has not acquired for this pass");
    if (stamp_) lineage::current().inherit(*stamp_);
    if (writer_) owner_->wait(stream_kind::compute, writer_);
    writer_ = nullptr;
    made_in_.check_read_by(pass_context::current().micro_batch);
    return block_.data;
  }

  void* for_writing() {
    require(!read_only_, "tensor: its memory was lent read-only; write to a clone of it");
    require(!follower,
            "tensor: this is one copy of a replicated tensor, and the copies would differ; write "
            "all with transfer(x, replicated), or write to a clone");
    ++writes_;
    void* data = after_all_copies();
    const std::scoped_lock lock(mutex_);
    stamp_ = lineage::current().stamp();
    return data;
  }

  /// The address, with the compute stream held until no copy reads or writes there.
  void* after_all_copies() {
    for_reading();
    const std::scoped_lock lock(mutex_);
    for (const event& reader : readers_) owner_->wait(stream_kind::compute, reader);
    readers_.clear();
    return block_.data;
  }

  /// Frees the memory, after all queued work on it. Views stay valid, but unreadable until
  /// `restore`.
  BERTH_LAZY void evict() {
    const std::scoped_lock lock(mutex_);
    if (evicted() || borrowed()) return;
    if (writer_) readers_.push_back(std::exchange(writer_, nullptr));
    free(std::exchange(readers_, {}));
  }

  /// New memory, which the caller fills with the former contents. That changes the version only of
  /// scratch, which the caller need not have kept.
  void* restore(stream_kind first_user) {
    const std::scoped_lock lock(mutex_);
    if (evicted()) block_ = owner_->allocate(block_.bytes, first_user);
    if (scratch_) ++restores_;
    return block_.data;
  }

  /// The same, but the former contents are in `whole` already, `offset` bytes from its start.
  void restore_in(std::shared_ptr<storage> whole, std::size_t offset) {
    const std::scoped_lock lock(mutex_);
    require(evicted() && offset + block_.bytes <= whole->bytes(),
            "storage: only evicted memory can become a part of a buffer that holds it");
    block_.data = static_cast<char*>(whole->address()) + offset;
    whole_ = std::move(whole);
    if (scratch_) ++restores_;
  }

  /// The address without any ordering, and the means to add it.
  void* address() const { return block_.data; }

  void written_until(event done) {
    const std::scoped_lock lock(mutex_);
    writer_ = std::move(done);
    stamp_ = lineage::current().stamp();
    lineage::current().launched();
  }

  void read_until(event done) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(readers_,
                  [&](const event& earlier) { return earlier->queue() == done->queue(); });
    readers_.push_back(std::move(done));
  }

 private:
  void free(const std::vector<event>& users) {
    if (whole_) {
      for (const event& user : users) owner_->wait(stream_kind::compute, user);
    } else {
      owner_->deallocate(block_, users);
    }
    whole_ = nullptr;
    block_.data = nullptr;
  }

  micro_batch_stamp made_in_ = pass_context::current().micro_batch;
  device* owner_;
  std::shared_ptr<device> shared_owner_;  ///< a dry run's device, which a tensor may outlive
  allocation block_;
  std::shared_ptr<storage> whole_;  ///< set if `block_` lies in that, and is no allocation itself
  bool read_only_ = false;
  std::function<void()> hand_back_;
  std::atomic<u64> writes_ = 0, restores_ = 0;
  std::atomic<bool> scratch_ = false;
  u64 serial_ = next_moment();
  std::mutex mutex_;
  std::shared_ptr<write_stamp> stamp_;
  event writer_;
  std::vector<event> readers_;
};

}  // namespace berth::detail
