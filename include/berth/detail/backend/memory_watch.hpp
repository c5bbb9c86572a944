// Records the existing memory that a user's function reads, to detect later writes to it.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/base/shape.hpp>
#include <berth/detail/backend/storage.hpp>

#include <map>

namespace berth::detail {

struct memory_read {
  std::weak_ptr<storage> memory;  ///< weak, so that watching keeps nothing alive
  u64 version;
  shape extents;

  bool overwritten() const {
    const auto held = memory.lock();
    return held && !held->is_scratch() && held->version() != version;
  }
};

/// By the storage's serial number.
using memory_reads = std::map<u64, memory_read>;

/// Scoped record of this thread's reads of memory that was allocated before the scope.
class memory_watch {
 public:
  BERTH_LAZY memory_reads take() { return std::move(reads_); }

  static void record_read(const std::shared_ptr<storage>& memory, const shape& extents) {
    for (memory_watch* each = innermost(); each != nullptr; each = each->scope_.before()) {
      if (memory->serial() < each->start_)
        each->reads_.try_emplace(memory->serial(), memory_read{memory, memory->version(), extents});
    }
  }

  /// Marks older memory that a watched function writes as scratch, since each call changes it.
  static void record_write(storage& memory) {
    if (innermost() != nullptr && memory.serial() < innermost()->start_) memory.mark_scratch();
  }

 private:
  BERTH_SHARED static memory_watch*& innermost() {
    thread_local memory_watch* watch = nullptr;
    return watch;
  }

  u64 start_ = next_moment();
  memory_reads reads_;
  scoped_value<memory_watch*> scope_{innermost(), this};
};

}  // namespace berth::detail
