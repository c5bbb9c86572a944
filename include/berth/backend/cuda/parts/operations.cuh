// The kernels of the operations that Llama does not use.
#pragma once

#include <berth/backend/cuda/skeleton.cuh>
#include <berth/backend/kernels/layer_norm.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_operation_kernels() {
  register_kernels<layer_norm_kernel, layer_norm_backward_kernel, layer_norm_parameters_kernel>();
}

}  // namespace berth::detail
