// A stream-ordered allocator of host memory. A freed block is reused at once, because the compute
// queue runs its old users before its new ones.
#pragma once

#include <berth/detail/backend/cpu/arena.hpp>
#include <berth/detail/backend/cpu/queue.hpp>

#include <array>
#include <cstdlib>
#include <deque>

namespace berth::detail {

/// Resident memory stays within about 10% of the peak of allocated bytes.
class host_pool {
 public:
  using block = host_arena::block;

  explicit host_pool(work_queue& compute) : compute_(&compute) {}

  /// `data` is null if memory is exhausted. Queues other than compute must wait for the ticket.
  block take(std::size_t bytes, stream_kind first_user) {
    const std::scoped_lock lock(mutex_);
    if (exact) return take_exactly(bytes);
    if (bytes > std::size_t{1} << 62) return {};
    const std::size_t size = (bytes + alignment - 1) / alignment * alignment;
    host_arena& arena =
        first_user != stream_kind::compute ? incoming_ : (size < 1 << 16 ? small_ : large_);
    const std::size_t peak = std::max(peak_, used_ + size);
    const std::size_t allowance = peak + peak / 10 + 3 * host_arena::page;

    while (!in_copy_.empty() && in_copy_.front().copied()) reclaim_oldest();
    char* data = find(arena, size);
    if (data == nullptr) return {};
    std::size_t growth = arena.growth(data, size);
    while (growth > 0 && resident() + growth > allowance && !in_copy_.empty()) {
      reclaim_oldest();
      data = arena.find(size);
      growth = arena.growth(data, size);
    }
    const block taken = arena.take(data, size);
    if (growth > 0) trim_to(allowance);
    used_ += size;
    peak_ = peak;
    return taken;
  }

  /// `users` are the copies that may still use the block.
  void give(void* data, std::size_t bytes, std::span<const event> users) {
    const std::scoped_lock lock(mutex_);
    if (exact) return give_exactly(data, users);
    dropped gone{static_cast<char*>(data),
                 (bytes + alignment - 1) / alignment * alignment,
                 {users.begin(), users.end()}};
    used_ -= gone.size;
    if (gone.copied())
      reclaim(gone);
    else
      in_copy_.push_back(std::move(gone));  // to reuse it now would stall the compute queue
  }

  bool contains(const void* address) const {
    const std::scoped_lock lock(mutex_);
    if (!exact)
      return large_.contains(address) || small_.contains(address) || incoming_.contains(address);
    const auto next = exact_ends_.upper_bound(address);
    return next != exact_ends_.begin() && std::less<>{}(address, std::prev(next)->second);
  }

 private:
  struct dropped {
    char* data;
    std::size_t size;
    std::vector<event> users;

    bool copied() const {
      return std::ranges::all_of(
          users, [](const event& user) { return static_cast<const cpu_event&>(*user).passed(); });
    }
  };

  static constexpr std::size_t alignment = 64;

  // AddressSanitizer sees overruns and stale pointers only in exact blocks that are really freed.
#ifdef BERTH_ADDRESS_SANITIZER
  static constexpr bool exact = true;
#else
  static constexpr bool exact = false;
#endif

  BERTH_LAZY block take_exactly(std::size_t bytes) {
    void* data = nullptr;
    if (posix_memalign(&data, alignment, bytes) != 0) return {};
    exact_ends_.emplace(data, static_cast<char*>(data) + bytes);
    return {static_cast<char*>(data)};
  }

  BERTH_LAZY void give_exactly(void* data, std::span<const event> users) {
    exact_ends_.erase(data);
    compute_->push_at_once([data, users = std::vector(users.begin(), users.end())] {
      for (const event& user : users) user->wait();
      std::free(data);
    });
  }

  std::array<host_arena*, 3> arenas() { return {&large_, &incoming_, &small_}; }
  std::size_t resident() const {
    return large_.resident() + small_.resident() + incoming_.resident();
  }

  char* find(host_arena& arena, std::size_t size) {
    if (char* data = arena.find(size)) return data;
    while (!in_copy_.empty()) reclaim_oldest();
    compute_->wait(compute_->latest());
    for (host_arena* each : arenas()) each->unmap_unused();
    return arena.find(size);
  }

  void reclaim(const dropped& gone) {
    for (host_arena* arena : arenas()) {
      if (arena->contains(gone.data)) return arena->give(gone.data, gone.size, compute_->latest());
    }
  }

  void reclaim_oldest() {
    const dropped& oldest = in_copy_.front();
    if (!oldest.copied()) {
      compute_->push_at_once([users = oldest.users] {
        for (const event& user : users) user->wait();
      });
    }
    reclaim(oldest);
    in_copy_.pop_front();
  }

  /// Releases pages in queue order: after their old users, and before any new one.
  void trim_to(std::size_t allowance) {
    for (host_arena* arena : arenas()) {
      if (resident() <= allowance) return;
      arena->trim(resident() - allowance, [this](char* page) {
        return compute_->push_at_once([page] { madvise(page, host_arena::page, MADV_DONTNEED); });
      });
    }
  }

  work_queue* compute_;
  mutable std::mutex mutex_;
  // Three arenas. Small blocks would fragment the large ones' ranges. An incoming copy waits for
  // its range's last user, which in the other arenas is nearly always the latest task.
  host_arena large_{std::size_t{1} << 30, true}, small_{std::size_t{16} << 20, false},
      incoming_{std::size_t{256} << 20, true};
  std::deque<dropped> in_copy_;
  std::size_t used_ = 0, peak_ = 0;
  std::map<const void*, const void*> exact_ends_;
};

}  // namespace berth::detail
