// The kernels of the layers and the optimizer.
#pragma once

#include <berth/backend/cuda/skeleton.cuh>
#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/kernels/optimizer.hpp>

namespace berth::detail {

inline const bool layer_kernels =
    register_kernels<rms_norm_kernel, rms_norm_backward_kernel, rotary_table_kernel, rope_kernel,
                     swiglu_backward_kernel, dropout_kernel, attention_softmax_kernel,
                     gradient_squares_kernel, scale_gradients_kernel, adamw_kernel>();

}  // namespace berth::detail
