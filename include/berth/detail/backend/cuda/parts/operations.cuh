// The kernels of LayerNorm, sorting, indexing, running sums, logsumexp, sin and cos.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/index.hpp>
#include <berth/detail/backend/kernels/layer_norm.hpp>
#include <berth/detail/backend/kernels/logsumexp.hpp>
#include <berth/detail/backend/kernels/scan.hpp>
#include <berth/detail/backend/kernels/sine.hpp>
#include <berth/detail/backend/kernels/sort.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_operation_kernels() {
  register_kernels<layer_norm_kernel, layer_norm_backward_kernel, layer_norm_parameters_kernel,
                   sort_segments_kernel, merge_runs_kernel, find_suspects_kernel, gather_kernel,
                   scatter_in_order_kernel, scatter_sorted_kernel, one_hot_kernel,
                   running_sum_kernel, exp_sums_kernel, sine_kernel>();
}

}  // namespace berth::detail
