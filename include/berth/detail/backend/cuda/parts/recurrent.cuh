// The kernels of the causal convolution and the gated delta rule.
#pragma once

#include <berth/detail/backend/cuda/tile_team.cuh>
#include <berth/detail/backend/kernels/convolution.hpp>
#include <berth/detail/backend/kernels/delta_rule.hpp>

namespace berth::detail {

template <>
inline constexpr int resident_blocks<convolution_backward_kernel> = 1;

BERTH_REGISTRATION void register_recurrent_kernels() {
  register_kernels<convolution_kernel, convolution_backward_kernel, convolution_state_kernel,
                   delta_gates_kernel>();
  register_tile_kernels<delta_prepare_kernel, delta_scan_kernel, delta_scan_backward_kernel,
                        delta_gradients_kernel>();
}

}  // namespace berth::detail
