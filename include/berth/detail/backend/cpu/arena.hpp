// A best-fit allocator over reserved address space. Free ranges coalesce, so pages that one step
// has touched serve the next, whatever the sizes of its tensors.
#pragma once

#include <berth/base/detail/config.hpp>

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace berth::detail {

/// Does only bookkeeping. The owner locks it, and orders the work on its blocks.
class host_arena {
 public:
  /// The unit in which memory is counted as resident, and goes back to the system.
  static constexpr std::size_t page = std::size_t{2} << 20;

  struct block {
    char* data = nullptr;
    u64 ticket = 0;  ///< the compute queue's last task that may use it
  };

  /// Reserves at least `segment_bytes` at a time, which costs nothing until it is touched.
  host_arena(std::size_t segment_bytes, bool huge_pages)
      : segment_bytes_(segment_bytes), huge_pages_(huge_pages) {}

  /// The start of the smallest free range that holds `size`, or null if the system has no room.
  char* find(std::size_t size) {
    const auto fit = by_size_.lower_bound({size, nullptr});
    if (fit != by_size_.end()) return fit->second;
    char* start = reserve(std::max(size, segment_bytes_));
    return start != nullptr ? start : reserve(size);
  }

  /// By how much `take` would raise `resident`.
  std::size_t growth(const char* data, std::size_t size) {
    const auto pages = pages_of(data, size);
    return page * static_cast<std::size_t>(std::count(pages.begin(), pages.end(), 0));
  }

  /// Allocates `size` bytes at an address that `find` returned.
  block take(char* data, std::size_t size) {
    resident_ += growth(data, size);
    std::ranges::fill(pages_of(data, size), 1);
    const range whole = remove(free_.find(data));
    if (whole.size > size) add(data + size, {whole.size - size, whole.ticket});
    return {data, whole.ticket};
  }

  void give(char* data, std::size_t size, u64 ticket) {
    if (const auto next = free_.find(data + size); next != free_.end()) size += remove(next).size;
    if (auto before = free_.lower_bound(data); before != free_.begin()) {
      --before;
      if (before->first + before->second.size == data) {
        data = before->first;
        size += remove(before).size;
      }
    }
    add(data, {size, ticket});
  }

  /// Releases free pages until `resident` has fallen by `bytes` or none is left. `drop(address)`
  /// queues the release of one page, and returns that task's ticket.
  template <class Drop>
  void trim(std::size_t bytes, Drop drop) {
    const std::size_t goal = resident_ - std::min(resident_, bytes);
    // Start at the ends of the largest ranges, which best fit reuses last.
    for (auto each = by_size_.rbegin(); each != by_size_.rend() && each->first >= page; ++each) {
      const auto [size, data] = *each;
      const std::size_t lead = distance_to_page(data);
      for (std::size_t count = (size - lead) / page; count > 0 && resident_ > goal; --count) {
        char* address = data + lead + (count - 1) * page;
        if (std::exchange(pages_of(address, page)[0], 0) == 0) continue;
        resident_ -= page;
        free_.at(data).ticket = drop(address);
      }
    }
  }

  /// Unmaps the segments that hold no block. No work on them may be queued.
  void unmap_unused() {
    std::erase_if(segments_, [this](const auto& entry) {
      const auto& [start, part] = entry;
      const std::size_t size = part.touched.size() * page;
      const auto whole = free_.find(start);
      if (whole == free_.end() || whole->second.size != size) return false;
      remove(whole);
      resident_ -= size - growth(start, size);
      munmap(part.mapping, size + page);
      return true;
    });
  }

  std::size_t resident() const { return resident_; }

  bool contains(const void* address) const {
    auto next = segments_.upper_bound(address);
    if (next == segments_.begin()) return false;
    --next;
    return std::less<const void*>{}(address, next->first + next->second.touched.size() * page);
  }

 private:
  struct range {
    std::size_t size;
    u64 ticket;
  };
  struct segment {
    void* mapping;
    std::vector<char> touched;  ///< one flag per page
  };
  using free_ranges = std::map<char*, range>;

  static std::size_t distance_to_page(const void* address) {
    return -reinterpret_cast<std::uintptr_t>(address) % page;
  }

  char* reserve(std::size_t bytes) {
    const std::size_t pages = (bytes + page - 1) / page;
    // The spare page aligns the start, and keeps the ranges of two segments from joining.
    void* mapping = mmap(nullptr, (pages + 1) * page, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    char* start = static_cast<char*>(mapping) + distance_to_page(mapping);
    if (huge_pages_) madvise(start, pages * page, MADV_HUGEPAGE);
    segments_.emplace(start, segment{mapping, std::vector<char>(pages)});
    add(start, {pages * page, 0});
    return start;
  }

  std::span<char> pages_of(const char* data, std::size_t size) {
    auto& [start, part] = *std::prev(segments_.upper_bound(data));
    const auto offset = static_cast<std::size_t>(data - start);
    return {&part.touched[offset / page], (offset + size - 1) / page - offset / page + 1};
  }

  void add(char* data, range extent) {
    free_.emplace(data, extent);
    by_size_.emplace(extent.size, data);
  }

  range remove(free_ranges::iterator entry) {
    by_size_.erase({entry->second.size, entry->first});
    return free_.extract(entry).mapped();
  }

  std::size_t segment_bytes_;
  bool huge_pages_;
  std::map<char*, segment, std::less<>> segments_;
  free_ranges free_;
  std::set<std::pair<std::size_t, char*>> by_size_;  ///< the same ranges
  std::size_t resident_ = 0;
};

}  // namespace berth::detail
