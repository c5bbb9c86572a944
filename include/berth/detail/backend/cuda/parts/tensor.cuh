// The kernels of the tensor operations.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/kernels/reduce.hpp>

namespace berth::detail {

template <>
inline constexpr int resident_blocks<reduce_columns_kernel<float>> = 4;
template <>
inline constexpr int resident_blocks<reduce_columns_kernel<i64>> = 2;

BERTH_REGISTRATION void register_tensor_kernels() {
  register_kernels<map_kernel<float>, map_kernel<i64>, iota_kernel, random_kernel,
                   reduce_rows_kernel<float>, reduce_rows_kernel<i64>, reduce_columns_kernel<float>,
                   reduce_columns_kernel<i64>>();
}

}  // namespace berth::detail
