// What the shim's versions of CUDA's built-in variables and functions are made of.
#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming)
extern thread_local constinit uint3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace simulator {

inline constexpr std::size_t most_shared_bytes = std::size_t{227} << 10;

/// Queues `thread` once for every thread of the grid. `words` are the arguments' bytes: those that
/// point into CUDA's memory must point to the current GPU's.
cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                         std::function<void()> thread, const std::vector<const void*>& words);

/// Queues `work` once, under the same rules.
cudaError_t queue_host_loop(const char* call, cudaStream_t on, std::function<void()> work,
                            const std::vector<const void*>& words);

struct grid_shape {
  unsigned blocks, threads, cluster;
  std::size_t shared_bytes;
};

void run_grid(grid_shape shape, const std::function<void()>& thread);

void sync_block();
void sync_cluster();
unsigned cluster_size();

/// The dynamic shared memory of the running cluster's blocks.
std::size_t shared_bytes();
unsigned char* shared_memory_of(unsigned rank);

/// Between a shared variable's address and the 32 bits that a GPU has for it. They keep alignment.
std::size_t shared_offset_of(const void* shared);
void* shared_at(std::size_t offset);

/// Whether block `rank` of this cluster has started and not ended.
bool is_running(unsigned rank);

/// A CUDA thread of the running cluster.
struct thread_id {
  unsigned rank, index;

  friend auto operator<=>(const thread_id&, const thread_id&) = default;
};
thread_id this_thread();

using sleepers = std::vector<thread_id>;

/// Stops this thread until `wake(others)`.
void sleep_in(sleepers& others);
void wake(sleepers& all);

/// Records that this thread has broken a rule, and ends the grid.
[[noreturn]] void trap(const std::string& what);

/// Where block `rank` of this cluster has the shared variable at `address`.
void* shared_address_in(unsigned rank, const void* address);

/// Waits for the lanes of `mask`, and returns the value of lane `source`.
std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, unsigned source);

}  // namespace simulator
