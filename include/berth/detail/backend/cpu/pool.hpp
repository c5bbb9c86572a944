// Host memory in queue order. A block that the host has dropped is handed out again at once,
// because the compute queue runs its old users before its new ones.
#pragma once

#include <berth/detail/backend/cpu/queue.hpp>
#include <berth/detail/backend/device.hpp>

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <tuple>
#include <vector>

namespace berth::detail {

class host_pool {
 public:
  struct block {
    void* data = nullptr;
    u64 ticket = 0;              ///< the compute queue's last task that may use it
    std::vector<event> users{};  ///< copies that may still use it
  };

  explicit host_pool(work_queue& compute) : compute_(&compute) {}

  /// The block has no data if the system has no room.
  block take(std::size_t bytes, lane first_user) {
    const std::size_t size = size_class(bytes);
    const std::scoped_lock lock(mutex_);
    auto found = cached_.lower_bound({size, false, 0});
    if (found == cached_.end() || found->first.size > size + size / 4) return {fresh(size)};
    const auto first_in_copy = cached_.lower_bound({found->first.size, true, 0});
    if (first_user == lane::compute) {
      // The latest block is still in cache, but one that a copy uses would stall the queue.
      if (found != first_in_copy) found = std::prev(first_in_copy);
    } else if (first_in_copy != cached_.end() && first_in_copy->first.size == found->first.size &&
               first_in_copy->first.release < found->first.release) {
      found = first_in_copy;  // another queue waits least for the oldest
    }
    return remove(found);
  }

  void give(void* data, std::span<const event> users) {
    const std::scoped_lock lock(mutex_);
    const key where{.size = sizes_.at(data), .in_copy = !users.empty(), .release = ++releases_};
    cached_.emplace(where, block{data, compute_->latest(), {users.begin(), users.end()}});
    by_age_.emplace(where.release, where);
    cached_bytes_ += where.size;
    if (exact) evict_down_to(0);
  }

  /// How often the pool has compared two cached blocks, which is the measure of its searching.
  u64 comparisons() const {
    const std::scoped_lock lock(mutex_);
    return comparisons_;
  }

  bool contains(const void* address) const {
    const std::scoped_lock lock(mutex_);
    auto next = sizes_.upper_bound(address);
    if (next == sizes_.begin()) return false;
    --next;
    return std::less<>{}(
        address, static_cast<const void*>(static_cast<const char*>(next->first) + next->second));
  }

 private:
  struct key {
    std::size_t size;
    bool in_copy;
    u64 release;  ///< counts the calls of `give`
  };
  struct counting_less {
    u64* count;
    bool operator()(const key& a, const key& b) const {
      ++*count;
      return std::tie(a.size, a.in_copy, a.release) < std::tie(b.size, b.in_copy, b.release);
    }
  };
  using cache = std::map<key, block, counting_less>;

  static constexpr std::size_t huge_page = std::size_t{2} << 20;

  // AddressSanitizer sees overruns and stale pointers only in exact blocks that are really freed.
#ifdef BERTH_ADDRESS_SANITIZER
  static constexpr bool exact = true;
#else
  static constexpr bool exact = false;
#endif

  /// Eight classes between two powers of two.
  static std::size_t size_class(std::size_t bytes) {
    const std::size_t step = exact ? 1 : std::max<std::size_t>(std::bit_floor(bytes) / 8, 256);
    return (bytes + step - 1) / step * step;
  }

  void* fresh(std::size_t size) {
    most_used_ = std::max(most_used_, held_bytes_ - cached_bytes_ + size);
    const std::size_t allowance =
        most_used_ + std::min(most_used_ / 2, 192 * huge_page) + 16 * huge_page;
    evict_down_to(allowance - size);
    void* data = from_system(size);
    if (data == nullptr) {
      evict_down_to(0);
      compute_->wait(compute_->latest());
      data = from_system(size);
    }
    if (data == nullptr) return nullptr;
    sizes_.emplace(data, size);
    held_bytes_ += size;
    return data;
  }

  static void* from_system(std::size_t size) {
    const bool large = size >= 2 * huge_page;
    void* data = nullptr;
    if (posix_memalign(&data, large ? huge_page : 64, size) != 0) return nullptr;
    if (large) madvise(data, size, MADV_HUGEPAGE);
    return data;
  }

  block remove(cache::iterator entry) {
    cached_bytes_ -= entry->first.size;
    by_age_.erase(entry->first.release);
    return std::move(cached_.extract(entry).mapped());
  }

  /// Frees cached blocks, the oldest first, until the pool holds at most `bytes` or none is left.
  void evict_down_to(std::size_t bytes) {
    std::vector<block> leaving;
    while (held_bytes_ > bytes && !by_age_.empty()) {
      const key oldest = by_age_.begin()->second;
      leaving.push_back(remove(cached_.find(oldest)));
      held_bytes_ -= oldest.size;
      sizes_.erase(leaving.back().data);
    }
    if (leaving.empty()) return;
    compute_->push_at_once([leaving = std::move(leaving)] {
      for (const block& old : leaving) {
        for (const event& user : old.users) user->wait();
        std::free(old.data);
      }
    });
  }

  work_queue* compute_;
  mutable std::mutex mutex_;
  u64 comparisons_ = 0, releases_ = 0;
  cache cached_{counting_less{&comparisons_}};
  std::map<u64, key> by_age_;  ///< the same blocks, by their release
  std::map<const void*, std::size_t> sizes_;
  std::size_t cached_bytes_ = 0, held_bytes_ = 0, most_used_ = 0;
};

}  // namespace berth::detail
