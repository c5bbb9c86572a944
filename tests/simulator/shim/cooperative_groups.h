// Thread-block clusters, for a host compiler.
#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct cluster_group {
  static unsigned num_blocks() { return simulator::cluster_size(); }
  static unsigned block_rank() { return blockIdx.x % num_blocks(); }
  static unsigned thread_rank() { return block_rank() * blockDim.x + threadIdx.x; }
  static void sync() { simulator::sync_cluster(); }

  template <class T>
  static T* map_shared_rank(T* address, int rank) {
    return static_cast<T*>(simulator::shared_address_in(static_cast<unsigned>(rank), address));
  }
};

inline cluster_group this_cluster() { return {}; }

}  // namespace cooperative_groups
