// What a test can ask of the simulated CUDA runtime. See docs/testing.md.
//
// The simulator enforces these rules. A violation is printed, and the call that commits it, or the
// synchronization that meets it, fails. The process then exits with 1, so a violation in a
// destructor fails the test too.
// - Ownership. A stream, event, pool, cuBLAS handle or pointer must belong to the current GPU. The
//   exceptions are the event of `cudaStreamWaitEvent` and the two ends of a peer copy. With GCC,
//   the pointers inside a kernel's arguments are checked too.
// - Ordering. Streams run only as far as a synchronization demands, and memory is freed as early as
//   its stream allows. So a missing event gives a wrong result, or a report of memory used outside
//   its lifetime.
// - Memory. Fresh device memory and dynamic shared memory hold NaN. Copies and GEMMs are
//   bounds-checked. A kernel's write to the 256 bytes on either side of an allocation is found when
//   that is freed. A misaligned vector access traps with `SIGILL`.
// - Barriers. Warps run as far ahead of each other as the barriers allow, and a deadlocked block is
//   reported. `map_shared_rank` reports the use of a neighbour's shared memory while that block is
//   not running.
// - cuBLAS. Leading dimensions and types must be ones that cuBLAS takes. A batched GEMM's pointers
//   must be on the current GPU and aligned as cuBLAS needs, and each array of them aligned to 16
//   bytes.
// - Peer pools. A pool that `cudaMemPoolSetAccess` has opened to a peer gets zeros for every third
//   peer copy, since some real drivers lose such copies too.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace simulator {

inline constexpr int gpus = 8;

/// Makes every GPU an sm_75, sm_80, sm_90 or sm_90a: "75", "80", "90" or "90a". Call it before any
/// is used. The default is $BERTH_SIMULATOR_CARDS, or else "90", which has no code for `wgmma`.
void present_gpus(const std::string& name);

/// Whether the GPUs are "90a".
bool has_wgmma();

/// The `wgmma` instructions that warpgroups have completed so far.
long wgmma_count();

/// The calls of a cuBLAS GEMM that have been accepted so far, by the operands' type.
struct gemm_counts {
  long f32 = 0, bf16 = 0, f16 = 0;
};
gemm_counts blas_gemms();

/// Before sm_80, cuBLAS refuses all bf16 operands from now on, not only those with a float result.
void refuse_bf16();

/// The GPUs have no stream-ordered allocator, as fractional vGPUs have none. Call it before any is
/// used.
void remove_memory_pools();

/// The GPUs on which any thread has created a context, in ascending order.
std::vector<int> gpus_with_context();

/// How often the host has waited for a GPU so far.
long host_waits();

/// The broken rules since the last call. A process that ends with some untaken exits with 1.
std::vector<std::string> take_violations();

/// What the program has created and not yet given back.
struct resources {
  std::size_t device_blocks = 0;
  std::size_t pinned_blocks = 0;
  std::size_t streams = 0;
  std::size_t events = 0;

  friend bool operator==(const resources&, const resources&) = default;
};
resources live_resources();

/// The most device memory that the host has held on `gpu` at once.
std::size_t peak_bytes(int gpu);

/// Requests so far for device memory, pinned memory and cuBLAS handles.
long allocations();

/// After `successes` more of those, the next `failures` fail. berth retries once.
void fail_allocations(long successes, long failures = 2);

/// Direct copies from GPU `from` to GPU `to` report success and damage one bit.
void corrupt_link(int from, int to);

/// Neither GPU can reach the other's memory.
void remove_link(int first, int second);

/// Direct copies between GPUs so far.
long peer_copies();

/// `cudaSetDevice` does nothing, which is how a library without a guard behaves.
void ignore_set_device(bool ignore);

/// If not, launches and GEMMs are checked but compute nothing, and fresh memory holds zeros.
/// BERTH_SIMULATOR_KERNELS=0 in the environment starts a program that way.
void run_kernels(bool run);

}  // namespace simulator
