// The kernels of the losses' row pass, and those that move rows.
#pragma once

#include <berth/detail/backend/cuda/one_read.cuh>
#include <berth/detail/backend/kernels/divergence.hpp>
#include <berth/detail/backend/kernels/rows.hpp>

namespace berth::detail {

/// Unbounded, ptxas takes 66 registers on sm_90, two too many for a second resident block.
template <>
inline constexpr int resident_blocks<row_pass_kernel> = 2;

BERTH_REGISTRATION void register_loss_kernels() {
  register_kernels<prepare_labels_kernel, total_loss_kernel, expect_one_kernel, gather_rows_kernel,
                   scatter_add_rows_kernel, check_indices_kernel, scale_rows_kernel,
                   divergence_kernel>();
  register_launcher<row_pass_kernel, one_read::launch>();
}

}  // namespace berth::detail
