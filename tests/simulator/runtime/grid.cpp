// Runs a grid on the host, a cluster at a time. Shared variables are thread_local, so each block of
// a cluster has a host thread.
#include <condition_variable>
#include <cstring>
#include <simulator/runtime/block.hpp>
#include <simulator/runtime/in_flight.hpp>
#include <simulator/runtime/machine.hpp>
#include <thread>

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
// Hopper's kernels ask for the wider alignment.
[[gnu::aligned(
    1024)]] thread_local unsigned char dynamic_shared_bytes[simulator::most_shared_bytes];
}  // namespace berth::detail

namespace simulator {
namespace {

/// The host thread of one block of a cluster. Only one of them runs at a time.
struct cluster_rank {
  block_run block;
  unsigned char* shared_base = nullptr;
  std::mutex mutex;
  std::condition_variable changed;
  std::thread helper;
  bool helpers_turn = false;

  void advance_here() {
    shared_base = berth::detail::dynamic_shared_bytes;
    if (!block.started()) std::memset(shared_base, 0xFF, block.shape().shared_bytes);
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

/// Runs a cluster's blocks round-robin. False if they break a rule.
bool run_cluster(unsigned first, unsigned size) {
  const auto all = [size](bool (block_run::*holds)() const) {
    for (unsigned rank = 0; rank < size; ++rank) {
      if (!(rank_at(rank).block.*holds)()) return false;
    }
    return true;
  };
  for (;;) {
    for (unsigned rank = 0; rank < size; ++rank) {
      cluster_rank& place = rank_at(rank);
      if (place.block.stalled()) continue;
      rank == 0 ? place.advance_here() : place.advance_on_helper();
      if (place.block.trapped()) return false;
    }
    if (all(&block_run::ended)) return finish_in_flight();
    if (!all(&block_run::stalled)) continue;
    if (all(&block_run::at_cluster_barrier)) {
      for (unsigned rank = 0; rank < size; ++rank) rank_at(rank).block.pass_cluster_barrier();
    } else if (!land_awaited_load()) {  // only now, which is as late as the waits allow
      report(text("the threads of block ", first,
                  " wait at different barriers, or for something that never comes"));
      return false;
    }
  }
}

}  // namespace

void run_grid(grid_shape shape, const std::function<void()>& thread) {
  for (unsigned first = 0; first < shape.blocks; first += shape.cluster) {
    for (unsigned rank = 0; rank < shape.cluster; ++rank)
      rank_at(rank).block.start(shape, first + rank, thread);
    const bool fine = run_cluster(first, shape.cluster);
    forget_in_flight();
    if (!fine) return;
  }
}

void sync_block() { this_block->sync_block(); }
void sync_cluster() { this_block->sync_cluster(); }
unsigned cluster_size() { return this_block->shape().cluster; }
std::size_t shared_bytes() { return rank_at(0).block.shape().shared_bytes; }

thread_id this_thread() { return {blockIdx.x % cluster_size(), threadIdx.x}; }

void sleep_in(sleepers& others) {
  others.push_back(this_thread());
  this_block->suspend();
}

void wake(sleepers& all) {
  for (const thread_id each : all) rank_at(each.rank).block.wake(each.index);
  all.clear();
}

void trap(const std::string& what) {
  report(text("thread ", threadIdx.x, " of block ", blockIdx.x, " ", what));
  this_block->trap();
}

bool is_running(unsigned rank) { return rank < cluster_size() && rank_at(rank).block.resident(); }
unsigned char* shared_memory_of(unsigned rank) { return rank_at(rank).shared_base; }

// Static shared variables lie on either side of the dynamic memory.
constexpr std::ptrdiff_t dynamic_shared_offset = 1 << 30;

std::size_t shared_offset_of(const void* shared) {
  const auto distance = reinterpret_cast<std::intptr_t>(shared) -
                        reinterpret_cast<std::intptr_t>(berth::detail::dynamic_shared_bytes);
  return static_cast<std::size_t>(distance + dynamic_shared_offset);
}

void* shared_at(std::size_t offset) {
  return berth::detail::dynamic_shared_bytes +
         (static_cast<std::ptrdiff_t>(offset) - dynamic_shared_offset);
}

std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, unsigned source) {
  return this_block->exchange(mask, value, source);
}

void* shared_address_in(unsigned rank, const void* address) {
  if (!is_running(rank)) {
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
