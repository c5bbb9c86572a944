// The state of the simulated machine, and the rules that every call is held to.
#pragma once

#include <berth/base/launcher.hpp>

#include <cuda_runtime_api.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <simulator/simulator.hpp>
#include <string_view>

namespace simulator {

using berth::detail::text;

inline constexpr std::size_t gpu_bytes = std::size_t{16} << 30;
inline constexpr int host = -1;

/// What all the GPUs are, and what code the program has for them.
struct gpu_model {
  int capability = 90;
  std::size_t shared_bytes = std::size_t{227} << 10;  ///< the most that a block can ask for
  int resident_threads = 2048;                        ///< on a multiprocessor
  bool has_wgmma = false;                             ///< the code is for sm_90a

  /// From the names that `present_gpus` takes.
  static gpu_model named(std::string_view name);
};

/// Every kernel has what ptxas allows a block of 384 threads.
inline constexpr int registers_a_thread = 168;

struct pool {
  int gpu;
  bool opened_to_peers = false;
  int peer_copies_since = 0;  ///< into the pool, since it was opened
};

/// Device or pinned memory. It stays mapped while queued work refers to it.
struct block {
  block(int owner, std::size_t size);
  block(const block&) = delete;
  block& operator=(const block&) = delete;
  ~block();

  /// Whether the bytes on both sides are as they were.
  bool margins_intact() const;

  int gpu;  ///< or `host`
  std::size_t bytes;
  char* data;
  std::shared_ptr<pool> source{};
  bool returned = false;  ///< the host has asked to free it
  bool usable = false;    ///< between its allocation and its release, in stream order
};
using blocks = std::vector<std::shared_ptr<block>>;

struct stream;

/// A stream's first `count` tasks.
struct point {
  std::shared_ptr<stream> of;
  std::size_t count = 0;

  bool passed() const;
};

struct task {
  const char* call = "";
  std::function<void()> work{};
  blocks touched{};
  point after{};
  bool eager = false;  ///< runs as early as it may, where all others run as late as they may
};

struct stream : std::enable_shared_from_this<stream> {
  explicit stream(int owner) : gpu(owner) {}

  void push(task next);
  point end() { return {shared_from_this(), done + pending.size()}; }

  int gpu;
  std::deque<task> pending;
  std::size_t done = 0;
};

struct event {
  int gpu;
  bool timed;
  point at{};
  std::shared_ptr<double> seconds{};
  int queries = 0;
};

/// Live handles of one kind. A handle is never given out twice.
template <class Handle, class Object>
using table = std::map<Handle, std::shared_ptr<Object>>;

struct machine {
  std::recursive_mutex mutex;
  const char* call = "";
  std::set<int> contexts;
  std::vector<std::string> violations;
  gpu_model model = gpu_model::named(berth::detail::environment("BERTH_SIMULATOR_CARDS"));
  long host_waits = 0, allocations = 0, peer_copies = 0, wgmma_count = 0, mma_count = 0;
  gemm_counts blas_gemms{};
  long first_failure = 0, failures = 0;
  bool ignores_set_device = false, refuses_bf16 = false, has_pools = true;
  bool runs_kernels = berth::detail::environment_number("BERTH_SIMULATOR_KERNELS", 1) != 0;

  std::uintptr_t handles = 0x1000;
  table<cudaStream_t, stream> streams;
  table<cudaEvent_t, event> events;
  table<cudaMemPool_t, pool> pools;
  std::array<std::shared_ptr<stream>, gpus> default_streams;
  std::set<std::shared_ptr<stream>> busy;
  std::map<const void*, std::shared_ptr<block>> memory;
  std::array<std::size_t, gpus> used_bytes{}, peak_bytes{};
  std::set<std::pair<int, int>> peers, corrupt_links, missing_links;
};

machine& state();

extern thread_local constinit int current_gpu;
extern thread_local constinit cudaError_t last_error;

/// Ends a call with a status.
struct refusal {
  cudaError_t status;
};

/// Records a broken rule.
void report(const std::string& what);

/// Records a broken rule and ends the call, unless `condition` holds.
template <class... Words>
void expect(bool condition, const Words&... words) {
  if (condition) return;
  report(text(words...));
  throw refusal{cudaErrorInvalidValue};
}

/// Runs the body of a call that creates no context.
template <class Body>
cudaError_t query(const char* call, Body body) {
  const std::scoped_lock lock(state().mutex);
  state().call = call;
  try {
    body();
  } catch (const refusal& failure) {
    return last_error = failure.status;
  }
  return cudaSuccess;
}

/// Runs the body of a call that creates a context on the current GPU.
template <class Body>
cudaError_t on_gpu(const char* call, Body body) {
  return query(call, [&] {
    state().contexts.insert(current_gpu);
    body();
  });
}

inline void expect_current(const char* what, int gpu) {
  expect(gpu == current_gpu, "the ", what, " belongs to GPU ", gpu, ", but GPU ", current_gpu,
         " is current");
}

inline void require_gpu(int gpu) {
  if (gpu < 0 || gpu >= gpus) throw refusal{cudaErrorInvalidDevice};
}

template <class Handle, class Object>
Handle add(table<Handle, Object>& handles, std::shared_ptr<Object> object) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): handles are opaque
  const auto handle = reinterpret_cast<Handle>(state().handles += 16);
  handles.emplace(handle, std::move(object));
  return handle;
}

template <class Handle, class Object>
Object& find(const table<Handle, Object>& handles, Handle handle, const char* what) {
  const auto found = handles.find(handle);
  expect(found != handles.end(), "the ", what, " does not exist");
  return *found->second;
}

/// The same, and it must belong to the current GPU.
template <class Handle, class Object>
Object& find_own(const table<Handle, Object>& handles, Handle handle, const char* what) {
  Object& object = find(handles, handle, what);
  expect_current(what, object.gpu);
  return object;
}

stream& any_stream(cudaStream_t handle);
stream& own_stream(cudaStream_t handle);

/// The block that holds `address`, or null for pageable memory.
std::shared_ptr<block> block_at(const void* address);

/// The block of `gpu` that holds all these bytes.
std::shared_ptr<block> memory_on(int gpu, const void* address, std::size_t bytes);

/// Counts a request for memory, and refuses it if a test has asked for that.
void count_allocation();

/// Runs what `until` depends on, and nothing else.
void run_until(const point& until);

/// The same, as a wait of the host. It fails if the work breaks a rule.
void wait_for(const std::vector<point>& points);
void wait_for_gpu(int gpu);

}  // namespace simulator
