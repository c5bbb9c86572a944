// An array's copy in pinned host memory. Both directions use the copy stream, and no host wait.
#pragma once

#include <berth/detail/backend/map.hpp>

#include <map>

namespace berth::detail {

/// Pinned host memory in pages. It keeps what it has, since freeing that would wait for the GPU,
/// and so never holds more than was once in use together. Only one device's copy stream touches it,
/// so a page can be given back as soon as its last copy is queued.
class pinned_pool {
 public:
  static constexpr std::size_t usual_page = std::size_t{1} << 20;

  /// Consecutive pages of one allocation.
  struct extent {
    char* data;
    std::size_t bytes, allocation;
  };

  explicit pinned_pool(device& place, std::size_t page = usual_page)
      : place_(&place), page_(page) {}
  pinned_pool(const pinned_pool&) = delete;
  pinned_pool& operator=(const pinned_pool&) = delete;

  ~pinned_pool() {
    try {
      if (!allocations_.empty() && !place_->inherited()) place_->record(stream_kind::copy)->wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed device reports at its next wait
    }
  }

  device& place() const { return *place_; }

  BERTH_LAZY std::vector<extent> take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const std::size_t pages = (bytes + page_ - 1) / page_;
    if (pages > free_.size()) {
      const std::size_t more = (pages - free_.size()) * page_;
      allocations_.push_back(place_->allocate_host(more));
      add({allocations_.back().get(), more, allocations_.size()});
    }
    std::vector<extent> taken;
    for (std::size_t i = 0; i < pages; ++i) {
      const auto [data, allocation] = *free_.begin();
      free_.erase(free_.begin());
      if (taken.empty() || taken.back().allocation != allocation ||
          taken.back().data + taken.back().bytes != data)
        taken.push_back({data, 0, allocation});
      taken.back().bytes += page_;
    }
    return taken;
  }

  BERTH_LAZY void give(const std::vector<extent>& taken) {
    const std::scoped_lock lock(mutex_);
    for (const extent& each : taken) add(each);
  }

 private:
  BERTH_LAZY void add(const extent& pages) {
    for (std::size_t offset = 0; offset < pages.bytes; offset += page_)
      free_.emplace(pages.data + offset, pages.allocation);
  }

  device* place_;
  std::size_t page_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<char>> allocations_;
  std::map<char*, std::size_t> free_;  ///< each page's allocation
};

class host_copy {
 public:
  /// Starts to copy `x`, which is on the device of `pool`.
  host_copy(const array& x, std::shared_ptr<pinned_pool> pool) : host_copy(std::move(pool), x) {
    const array source = as_dense(x);
    stored_ = transfer(source.read_unchecked().as<char>(), host_direction::to_host);
    source.memory->read_until(stored_);
  }

  /// The same with memory of its own. The compute stream waits for the copy.
  explicit host_copy(const array& x)
      : host_copy(x,
                  std::make_shared<pinned_pool>(x.place(), std::max<std::size_t>(x.bytes(), 1))) {
    await_store();
  }

  host_copy(const host_copy&) = delete;
  host_copy& operator=(const host_copy&) = delete;
  ~host_copy() { pool_->give(pages_); }

  /// Makes the compute stream wait until the original has been read, so that its memory is free in
  /// that stream's order. Otherwise slow copies would pile up on the device.
  void await_store() { pool_->place().wait(stream_kind::compute, stored_); }

  /// A new array on the device, which is filled after the compute stream's work so far, and beside
  /// its later work.
  array fetch() const {
    array out = allocate(pool_->place(), type_, extents_);
    out.memory->written_until(fetch_to(static_cast<char*>(out.memory->address())));
    return out;
  }

  /// The same into given memory. Returns the event of the copy's end.
  event fetch_to(char* on_device) const { return transfer(on_device, host_direction::to_device); }

 private:
  /// Once this has returned, a failed copy gives the pages back.
  host_copy(std::shared_ptr<pinned_pool> pool, const array& like)
      : pool_(std::move(pool)),
        pages_(pool_->take(like.bytes())),
        bytes_(like.bytes()),
        type_(like.type),
        extents_(like.extents) {}

  event transfer(char* on_device, host_direction direction) const {
    device& place = pool_->place();
    place.wait(stream_kind::copy, place.record());
    std::size_t done = 0;
    for (const pinned_pool::extent& each : pages_) {
      const std::size_t bytes = std::min(each.bytes, bytes_ - done);
      place.copy_host(on_device + done, each.data, bytes, direction);
      done += bytes;
    }
    return place.record(stream_kind::copy);
  }

  std::shared_ptr<pinned_pool> pool_;
  std::vector<pinned_pool::extent> pages_;
  std::size_t bytes_;
  dtype type_;
  shape extents_;
  event stored_;
};

}  // namespace berth::detail
