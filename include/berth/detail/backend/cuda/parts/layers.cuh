// The kernels of the layers and the optimizer.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/adamw_8bit.hpp>
#include <berth/detail/backend/kernels/adapters.hpp>
#include <berth/detail/backend/kernels/attention.hpp>
#include <berth/detail/backend/kernels/layers.hpp>
#include <berth/detail/backend/kernels/optimizer.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_layer_kernels() {
  register_kernels<rms_norm_kernel, rms_norm_backward_kernel, rotary_table_kernel, rope_kernel,
                   swiglu_kernel, swiglu_backward_kernel, dropout_kernel, stack_adapters_kernel,
                   dropped_product_kernel, pad_sequences_kernel, attention_softmax_kernel,
                   gradient_squares_kernel, scale_gradients_kernel, adamw_kernel, adamw_8bit_kernel,
                   convert_moment_kernel, sgd_kernel>();
}

}  // namespace berth::detail
