// The kernels of the losses' row pass, and those that move rows.
#pragma once

#include <berth/backend/cuda/one_read.cuh>
#include <berth/backend/kernels/rows.hpp>

namespace berth::detail {

inline const bool loss_kernels =
    register_kernels<prepare_labels_kernel, total_loss_kernel, expect_one_kernel,
                     gather_rows_kernel, scatter_add_rows_kernel, check_indices_kernel,
                     scale_rows_kernel>() &&
    register_launcher<row_pass_kernel, one_read::launch>();

}  // namespace berth::detail
