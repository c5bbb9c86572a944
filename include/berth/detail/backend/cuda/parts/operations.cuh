// The kernels of LayerNorm, sorting, indexing, cumsum, logsumexp and the rarer element-wise
// functions.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/cuda/sort_scan.cuh>
#include <berth/detail/backend/kernels/index.hpp>
#include <berth/detail/backend/kernels/layer_norm.hpp>
#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/kernels/reduce.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_operation_kernels() {
  register_kernels<layer_norm_kernel, layer_norm_backward_kernel, layer_norm_parameters_kernel,
                   sort_keys_kernel, segment_top_k_kernel, find_suspects_kernel, gather_kernel,
                   scatter_in_order_kernel, scatter_sorted_kernel, one_hot_kernel, exp_sums_kernel,
                   sine_kernel, special_kernel>();
  register_launcher<sort_rows_kernel, launch_sort_rows>();
  register_launcher<running_sum_kernel, launch_scan>();
}

}  // namespace berth::detail
