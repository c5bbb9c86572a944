// The kernels of quantized weights.
#pragma once

#include <berth/detail/backend/cuda/dequantize.cuh>

namespace berth::detail {

BERTH_REGISTRATION void register_quant_kernels() {
  register_kernels<dequantize_8bit_kernel, quantize_kernel, quantize_scales_kernel>();
  register_launcher<dequantize_4bit_kernel, launch_dequantize_4bit>();
}

}  // namespace berth::detail
