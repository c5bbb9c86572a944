// What the running cluster has started with Hopper's asynchronous instructions, and not finished.
//
// Everything takes effect as late as the waits allow. An operation holds its shared memory from
// when it is issued until then, and another that would conflict with it ends the grid.
#pragma once

#include <berth/detail/backend/cuda/hopper.cuh>

#include <array>
#include <deque>
#include <map>
#include <simulator/runtime/kernels.hpp>
#include <simulator/runtime/machine.hpp>

namespace simulator {

using berth::detail::u32;
using berth::detail::u64;

/// The shared address of dynamic shared memory. A GPU keeps the first KiB for itself.
inline constexpr u32 first_shared_address = 1024;

/// Shared addresses in one block of the cluster.
struct shared_range {
  unsigned rank = 0;
  u32 begin = 0, end = 0;

  bool overlaps(const shared_range& other) const {
    return rank == other.rank && begin < other.end && other.begin < end;
  }
};

/// Ends the grid with `words` unless `condition` holds.
template <class... Words>
void insist(bool condition, const Words&... words) {
  if (!condition) trap(text(words...));
}

/// Ends the grid unless these bytes are in this block's dynamic shared memory.
shared_range own_range(u32 address, std::size_t bytes);

inline unsigned char* shared_at(unsigned rank, u32 address) {
  return shared_memory_of(rank) + (address - first_shared_address);
}

/// Where a byte lies under a swizzle of `span` bytes: 32, 64 or 128, or 16 for none. The bits of
/// the address from 7 on flip those that count 16-byte pieces within the span.
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - 16)); }

struct barrier_state {
  int arrivals = 0, missing_arrivals = 0;
  long missing_bytes = 0;  ///< negative if bytes land before they are expected
  u32 parity = 0;          ///< of the current phase
  bool published = false;
  sleepers waiting{};

  /// Starts the next phase if this one is complete.
  void settle();
};

/// The barrier of block `rank`. Ends the grid if this thread may not use it.
barrier_state& barrier_in(unsigned rank, const u64& barrier);

/// What the simulator keeps in a CUtensorMap.
struct tiled_matrix {
  u64 mark;  ///< tells an encoded map from other bytes
  char* data;
  long columns, rows, row_bytes;
  u32 box_columns, box_rows, swizzle_span;
};

struct box_copy {
  tiled_matrix matrix;
  int2 corner;
  shared_range shared;
};

struct box_load : box_copy {
  barrier_state* barrier;
};

struct box_store : box_copy {
  std::vector<unsigned char> bytes;  ///< the shared memory as it was at the issue
  long group;
  bool has_read = false;
};

/// One thread's stores, oldest first.
struct store_queue {
  std::deque<box_store> stores;
  long groups = 0;
};

struct product {
  u64 a, b;
  bool accumulate;
  std::array<shared_range, 2> operands;
};

struct warpgroup {
  static constexpr unsigned size = 128;

  struct member {
    float* accumulators = nullptr;
    std::size_t products = 0, groups = 0;  ///< that this thread has issued and committed
    bool fenced = false;
  };
  struct group {
    std::size_t end;  ///< of its wgmmas
    unsigned commits = 0;
  };

  std::array<member, size> members{};
  std::vector<product> products;
  std::vector<group> groups;
  std::size_t finished_wgmmas = 0, finished_groups = 0;
  sleepers waiting;
};

struct register_pool {
  int spare = 0;
  unsigned donors = 0;                ///< threads that have released registers
  std::map<unsigned, int> resized{};  ///< registers by thread
  sleepers waiting{};
};

struct cluster_state {
  std::map<std::pair<unsigned, u32>, barrier_state> barriers;  ///< by rank and address
  std::vector<box_load> loads;
  std::map<thread_id, store_queue> stores;
  std::map<thread_id, u32> fenced_lanes;      ///< by warp, since its last store
  std::map<thread_id, warpgroup> warpgroups;  ///< `index` counts warpgroups
  std::map<unsigned, register_pool> registers;
};

/// Ends the grid unless the GPUs are sm_90a.
cluster_state& in_flight();

/// Ends the grid if an unfinished operation writes `range`, or reads it while this one `writes`.
void check_conflicts(const shared_range& range, bool writes, const char* operation);

// For the scheduler, between the threads' turns.

/// Lands one load whose barrier a thread waits at. False if there is none.
bool land_awaited_load();
/// After the cluster's last thread. False if it has left unfinished what it may not.
bool finish_in_flight();
void forget_in_flight();

/// Writes a store that has read its shared memory.
void write_box(const box_store& store);
void land(const box_load& load);

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* extents, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* steps,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill);

}  // namespace simulator
