// One thread block on the host. A CUDA thread runs until it has to wait, and only then needs a
// fiber of its own.
#pragma once

#include <array>
#include <bit>
#include <cstdlib>
#include <deque>
#include <simulator/runtime/fiber.hpp>
#include <simulator/runtime/kernels.hpp>

namespace simulator {

inline constexpr unsigned warp_size = 32;

class block_run;
inline thread_local constinit block_run* this_block = nullptr;

class block_run {
 public:
  void start(grid_shape shape, unsigned index, const std::function<void()>& body) {
    shape_ = shape;
    index_ = index;
    body_ = &body;
    started_ = 0;
    live_ = shape.threads;
    trapped_ = false;
    ready_.clear();
    at_block_barrier_.clear();
    at_cluster_barrier_.clear();
    idle_.clear();
    for (fiber& spare : fibers_) idle_.push_back(&spare);
    for (unsigned first = 0; first < shape.threads; first += warp_size)
      warps_[first / warp_size] = {~0U >> (warp_size - std::min(warp_size, live_ - first)), 0};
  }

  /// Runs until every thread has ended or waits for another block. Threads that can go on come
  /// before new ones, so a warp gets as far ahead of the others as the barriers let it.
  void advance() {
    this_block = this;
    blockIdx = {index_, 0, 0};
    blockDim = {shape_.threads, 1, 1};
    gridDim = {shape_.blocks, 1, 1};
    while (!stalled() && !trapped_) {
      if (ready_.empty()) {
        if (idle_.empty()) idle_.push_back(&fibers_.emplace_back());
        running_ = idle_.back();
        idle_.pop_back();
        running_->restart([] { this_block->run_threads(); });
      } else {
        threadIdx.x = ready_.back();
        ready_.pop_back();
        running_ = threads_[threadIdx.x].home;
      }
      running_->resume();
    }
  }

  const grid_shape& shape() const { return shape_; }
  bool started() const { return started_ > 0; }
  bool stalled() const { return ready_.empty() && started_ == shape_.threads; }
  bool trapped() const { return trapped_; }
  bool ended() const { return live_ == 0; }
  bool resident() const { return started() && !ended(); }
  bool at_cluster_barrier() const { return at_cluster_barrier_.size() == live_; }
  void pass_cluster_barrier() { release(at_cluster_barrier_); }

  /// The running thread stops until something wakes it.
  void suspend() {
    threads_[threadIdx.x].home = running_;
    running_->suspend();
  }

  void wake(unsigned thread) { ready_.push_back(thread); }

  /// No thread of the block runs again.
  [[noreturn]] void trap() {
    trapped_ = true;
    suspend();
    std::abort();
  }

  void sync_block() {
    at_block_barrier_.push_back(threadIdx.x);
    if (at_block_barrier_.size() == live_) release(at_block_barrier_);
    suspend();
  }

  void sync_cluster() {
    at_cluster_barrier_.push_back(threadIdx.x);
    suspend();
  }

  std::uint64_t exchange(unsigned mask, std::uint64_t value, unsigned source) {
    thread_state& self = threads_[threadIdx.x];
    self = {running_, mask, source, value, {}};
    warps_[threadIdx.x / warp_size].waiting |= lane_bit();
    try_exchange(mask);
    suspend();
    return self.result;
  }

 private:
  struct thread_state {
    fiber* home;
    unsigned mask, source;
    std::uint64_t value;
    std::uint64_t result;
  };

  struct warp_state {
    unsigned live, waiting;
  };

  static unsigned lane_bit() { return 1U << threadIdx.x % warp_size; }
  static unsigned lowest(unsigned lanes) { return static_cast<unsigned>(std::countr_zero(lanes)); }

  void release(std::vector<unsigned>& waiting) {
    ready_.insert(ready_.end(), waiting.begin(), waiting.end());
    waiting.clear();
  }

  void try_exchange(unsigned mask) {
    warp_state& warp = warps_[threadIdx.x / warp_size];
    const unsigned first = threadIdx.x / warp_size * warp_size;
    const unsigned members = mask & warp.live;
    if ((warp.waiting & members) != members) return;
    for (unsigned rest = members; rest != 0; rest &= rest - 1) {
      if (threads_[first + lowest(rest)].mask != mask) return;
    }
    for (unsigned rest = members; rest != 0; rest &= rest - 1) {
      thread_state& lane = threads_[first + lowest(rest)];
      const bool present = (members >> lane.source & 1) != 0;
      lane.result = present ? threads_[first + lane.source].value : ~std::uint64_t{0};
      ready_.push_back(first + lowest(rest));
    }
    warp.waiting &= ~members;
  }

  void run_threads() {
    while (ready_.empty() && started_ < shape_.threads) {
      // Every other block runs backwards, so that neither order hides a missing barrier.
      threadIdx.x = index_ % 2 == 0 ? started_ : shape_.threads - 1 - started_;
      ++started_;
      (*body_)();
      // As on a GPU, no barrier waits for a thread that has ended.
      warp_state& warp = warps_[threadIdx.x / warp_size];
      warp.live &= ~lane_bit();
      for (unsigned rest = warp.waiting; rest != 0; rest &= (rest - 1) & warp.waiting)
        try_exchange(threads_[threadIdx.x / warp_size * warp_size + lowest(rest)].mask);
      if (--live_ == at_block_barrier_.size()) release(at_block_barrier_);
    }
    idle_.push_back(running_);
    running_->suspend();
  }

  grid_shape shape_{};
  const std::function<void()>* body_ = nullptr;
  unsigned index_ = 0, started_ = 0, live_ = 0;
  bool trapped_ = false;
  std::array<thread_state, 1024> threads_{};
  std::array<warp_state, 1024 / warp_size> warps_{};
  std::vector<unsigned> ready_, at_block_barrier_, at_cluster_barrier_;
  std::deque<fiber> fibers_;
  std::vector<fiber*> idle_;
  fiber* running_ = nullptr;
};

}  // namespace simulator
