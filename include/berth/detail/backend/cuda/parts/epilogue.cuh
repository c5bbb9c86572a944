// The kernels of the fused loss's epilogue path.
#pragma once

#include <berth/detail/backend/cuda/exp_gemm.cuh>

namespace berth::detail {

BERTH_REGISTRATION void register_epilogue_kernels() {
  register_kernels<label_logits_kernel, overflow_guard_kernel, finish_epilogue_kernel>();
  register_launcher<exp_gemm_kernel, exp_gemm::launch>();
  backend_of(device_kind::gpu).takes_epilogue = exp_gemm::answer;
}

}  // namespace berth::detail
