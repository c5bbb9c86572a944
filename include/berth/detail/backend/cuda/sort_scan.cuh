// Sorting and prefix sums with CUB.
//
// One merge sort by (row, key) covers all rows: DeviceSegmentedSort waits on the host for its
// segment counts, and DeviceSegmentedRadixSort gives a long row a single block. Scans use
// BlockScan: the look-back of DeviceScan adds floats in an order that varies from run to run.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/scan.hpp>
#include <berth/detail/backend/kernels/sort.hpp>

#include <cub/block/block_scan.cuh>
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

inline constexpr int scan_threads = gpu_tuning.scan.last_axis_span / cuda_team::width;

/// A block scans one part, with one pack per thread.
template <class V>
__global__ void __launch_bounds__(scan_threads)
    scan_parts(const __grid_constant__ running_sum_kernel job) {
  using block_scan = cub::BlockScan<V, scan_threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename block_scan::TempStorage storage;
  const cuda_team team;
  const i64 row = blockIdx.x;
  const auto part = job.part_at(row);
  const i64 count = part.count - team.first();
  const i64 at = part.first + smaller(team.first(), part.count - 1) * part.step;
  pack<V, cuda_team::width> values{};
  if (count > 0) values = team.load<V>(job.in + at, count, 0, part.step);
  const V carry = part.carries ? team.element<V>(job.totals + (row - 1)) : V{0};
  V before = 0, all = 0;
  block_scan(storage).ExclusiveScan(scan_pack(values, V{0}), before, carry, add_wrapping{}, all);
  if (!job.out) {
    if (team.leader()) job.totals.as<V>()[row] = all;
  } else if (count > 0) {
    team.store(job.out + at, count,
               each([before](V sum) { return add_wrapping{}(before, sum); }, values), part.step);
  }
}

/// Leaves strided axes, and rows too short to fill a warp, to the generic kernel.
inline bool launch_scan(cuda_device& target, const running_sum_kernel& job) {
  if (job.inner != 1 || job.span < i64{warp_size} * cuda_team::width) return false;
  launch_kernel(target, is_floating(job.in.type) ? scan_parts<float> : scan_parts<i64>,
                {job.outer * job.parts, scan_threads}, job);
  return true;
}

}  // namespace berth::detail
