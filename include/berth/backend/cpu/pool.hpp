// Host memory in queue order. A block that the host has dropped is handed out again at once,
// because the compute queue runs its old users before its new ones.
#pragma once

#include <berth/backend/cpu/queue.hpp>
#include <berth/backend/device.hpp>

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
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
    auto found = cached_.lower_bound(size);
    if (found == cached_.end() || found->first > size + size / 4) return {fresh(size)};
    if (first_user == lane::compute) {
      // The latest block is still in cache, but one that a copy uses would stall the queue.
      for (auto next = cached_.upper_bound(found->first); next != found;) {
        if ((--next)->second.users.empty()) found = next;
      }
    }
    cached_bytes_ -= found->first;
    return std::move(cached_.extract(found).mapped());
  }

  void give(void* data, std::span<const event> users) {
    const std::scoped_lock lock(mutex_);
    const std::size_t size = sizes_.at(data);
    const auto added =
        cached_.emplace(size, block{data, compute_->latest(), {users.begin(), users.end()}});
    cached_bytes_ += size;
    if (exact) evict(added);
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
  using cache = std::multimap<std::size_t, block>;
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
    while (held_bytes_ + size > allowance) {
      evict(std::min_element(cached_.begin(), cached_.end(), [](const auto& a, const auto& b) {
        return a.second.ticket < b.second.ticket;
      }));
    }
    void* data = from_system(size);
    if (data == nullptr) {
      while (!cached_.empty()) evict(cached_.begin());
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

  void evict(cache::iterator entry) {
    cached_bytes_ -= entry->first;
    held_bytes_ -= entry->first;
    sizes_.erase(entry->second.data);
    compute_->push([old = std::move(cached_.extract(entry).mapped())] {
      for (const event& user : old.users) user->wait();
      std::free(old.data);
    });
  }

  work_queue* compute_;
  mutable std::mutex mutex_;
  cache cached_;
  std::map<const void*, std::size_t> sizes_;
  std::size_t cached_bytes_ = 0, held_bytes_ = 0, most_used_ = 0;
};

}  // namespace berth::detail
