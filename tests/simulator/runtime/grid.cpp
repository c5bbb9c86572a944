// Runs a grid on the host. A CUDA thread runs until it meets a barrier, and only then needs a fiber
// of its own. Shared variables are thread_local, so each block of a cluster has a host thread.
#include <bit>
#include <condition_variable>
#include <cstring>
#include <simulator/runtime/fiber.hpp>
#include <simulator/runtime/kernels.hpp>
#include <simulator/runtime/machine.hpp>
#include <thread>
#include <utility>

asm(R"(
  .pushsection .text
  .globl simulator_switch
  .type simulator_switch, @function
simulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

// NOLINTNEXTLINE(readability-identifier-naming)
thread_local constinit uint3 threadIdx{}, blockIdx{}, blockDim{}, gridDim{};

namespace berth::detail {
alignas(16) thread_local unsigned char dynamic_shared_bytes[simulator::most_shared_bytes];
}

namespace simulator {
namespace {

constexpr unsigned warp_size = 32;

class block_run;
thread_local constinit block_run* this_block = nullptr;

/// The threads of one block.
class block_run {
 public:
  void start(grid_shape shape, unsigned index, const std::function<void()>& body) {
    shape_ = shape;
    index_ = index;
    body_ = &body;
    started_ = 0;
    live_ = shape.threads;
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
    if (started_ == 0) std::memset(berth::detail::dynamic_shared_bytes, 0xFF, shape_.shared_bytes);
    while (!ready_.empty() || started_ < shape_.threads) {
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

  unsigned cluster_size() const { return shape_.cluster; }
  bool ended() const { return live_ == 0; }
  bool resident() const { return started_ > 0 && !ended(); }
  bool at_cluster_barrier() const { return at_cluster_barrier_.size() == live_; }
  void pass_cluster_barrier() { release(at_cluster_barrier_); }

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

  void suspend() {
    threads_[threadIdx.x].home = running_;
    running_->suspend();
  }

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
      // As on a card, no barrier waits for a thread that has ended.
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
  std::array<thread_state, 1024> threads_{};
  std::array<warp_state, 1024 / warp_size> warps_{};
  std::vector<unsigned> ready_, at_block_barrier_, at_cluster_barrier_;
  std::deque<fiber> fibers_;
  std::vector<fiber*> idle_;
  fiber* running_ = nullptr;
};

/// One place in a cluster. Only one of them runs at a time.
struct cluster_rank {
  block_run block;
  unsigned char* shared_base = nullptr;
  std::mutex mutex;
  std::condition_variable changed;
  std::thread helper;
  bool helpers_turn = false;

  void advance_here() {
    shared_base = berth::detail::dynamic_shared_bytes;
    block.advance();
  }

  void advance_on_helper() {
    std::unique_lock lock(mutex);
    if (!helper.joinable()) helper = std::thread([this] { help(); });
    helpers_turn = true;
    changed.notify_one();
    changed.wait(lock, [this] { return !helpers_turn; });
  }

  [[noreturn]] void help() {
    for (std::unique_lock lock(mutex);; changed.notify_one()) {
      changed.wait(lock, [this] { return helpers_turn; });
      advance_here();
      helpers_turn = false;
    }
  }
};

cluster_rank& rank_at(unsigned rank) {
  static berth::detail::immortal<std::array<cluster_rank, 8>> ranks;
  return ranks.value.at(rank);
}

/// False if the blocks can never go on.
bool run_cluster(unsigned size) {
  for (bool ended = false; !std::exchange(ended, true);) {
    for (unsigned rank = 0; rank < size; ++rank) {
      cluster_rank& place = rank_at(rank);
      if (place.block.ended()) continue;
      place.block.pass_cluster_barrier();
      rank == 0 ? place.advance_here() : place.advance_on_helper();
      if (!place.block.at_cluster_barrier()) return false;
      ended = ended && place.block.ended();
    }
  }
  return true;
}

}  // namespace

void run_grid(grid_shape shape, const std::function<void()>& thread) {
  for (unsigned first = 0; first < shape.blocks; first += shape.cluster) {
    for (unsigned rank = 0; rank < shape.cluster; ++rank)
      rank_at(rank).block.start(shape, first + rank, thread);
    if (!run_cluster(shape.cluster))
      return report(text("the threads of block ", first, " wait at different barriers"));
  }
}

void sync_block() { this_block->sync_block(); }
void sync_cluster() { this_block->sync_cluster(); }
unsigned cluster_size() { return this_block->cluster_size(); }

std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, unsigned source) {
  return this_block->exchange(mask, value, source);
}

void* shared_address_in(unsigned rank, const void* address) {
  if (rank >= cluster_size() || !rank_at(rank).block.resident()) {
    report(text("block ", blockIdx.x, " uses the shared memory of rank ", rank,
                ", which may not be running"));
    return const_cast<void*>(address);
  }
  // Every host thread lays its thread_local variables out alike.
  const auto offset = reinterpret_cast<std::intptr_t>(address) -
                      reinterpret_cast<std::intptr_t>(berth::detail::dynamic_shared_bytes);
  return rank_at(rank).shared_base + offset;
}

}  // namespace simulator
