// Sorting with CUB. One merge sort by (row, key) covers all rows: DeviceSegmentedSort waits on the
// host for its segment counts, and DeviceSegmentedRadixSort gives a long row a single block.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/sort.hpp>

#include <cub/device/device_merge_sort.cuh>

namespace berth::detail {

struct by_row_and_key {
  BERTH_HOST_DEVICE bool operator()(const sort_entry& a, const sort_entry& b) const {
    return a.row != b.row ? a.row < b.row : a.key < b.key;
  }
};

inline void launch_sort_rows(cuda_device& target, const sort_rows_kernel& job) {
  call_cub(target, "cub::DeviceMergeSort", [&](void* scratch, std::size_t& bytes, auto stream) {
    return cub::DeviceMergeSort::StableSortKeys(
        scratch, bytes, job.entries, job.size.rows * job.size.columns, by_row_and_key{}, stream);
  });
}

}  // namespace berth::detail
