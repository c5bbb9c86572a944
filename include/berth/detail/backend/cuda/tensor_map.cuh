// TMA tensor maps.
#pragma once

#include <berth/base/detail/view.hpp>
#include <berth/detail/backend/cuda/guard.cuh>

namespace berth::detail::hopper {

/// Null if the driver is too old.
inline auto* tensor_map_encoder() {
  static auto* const found =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return found;
}

/// For bf16 whose rows are aligned to 16 bytes. A box has 64 columns, and lies in shared memory
/// with the 128-byte swizzle.
inline CUtensorMap tensor_map(const cuda_gpu& gpu, const matrix_view& x, i64 rows, i64 columns,
                              cuuint32_t box_rows) {
  CUtensorMap map{};
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride[] = {static_cast<cuuint64_t>(x.stride) * sizeof(bf16)};
  const cuuint32_t box[] = {64, box_rows}, ones[] = {1, 1};
  gpu.call("cuTensorMapEncodeTiled", [&] {
    const CUresult status =
        tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.first.data, size, stride,
                             box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return static_cast<cudaError_t>(status);  // driver and runtime share error numbers
  });
  return map;
}

}  // namespace berth::detail::hopper
