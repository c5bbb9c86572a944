// CUB's block-wide scan, through shared memory.
#pragma once
#pragma GCC system_header

#include <cuda_runtime.h>

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int Threads, BlockScanAlgorithm>
struct BlockScan {
  struct TempStorage {
    T values[Threads];
  };

  explicit BlockScan(TempStorage& given) : storage(given) {}

  /// As in CUB, `aggregate` leaves `initial` out.
  template <class Combine>
  void ExclusiveScan(T input, T& output, T initial, Combine combine, T& aggregate) {
    if (blockDim.x != Threads) simulator::trap("cub::BlockScan in a block of another size");
    storage.values[threadIdx.x] = input;
    __syncthreads();
    output = initial;
    aggregate = storage.values[0];
    for (unsigned i = 1; i < Threads; ++i) {
      if (i == threadIdx.x) output = combine(initial, aggregate);
      aggregate = combine(aggregate, storage.values[i]);
    }
  }

  TempStorage& storage;
};

}  // namespace cub
