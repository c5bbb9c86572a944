// The kernels of routers and experts.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/experts.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_expert_kernels() {
  register_kernels<route_kernel, route_backward_kernel, balance_kernel, dispatch_kernel,
                   dispatch_offsets_kernel, combine_kernel, expert_addresses_kernel,
                   copy_experts_kernel, sum_blocks_kernel, expert_gate_kernel,
                   expert_gate_backward_kernel>();
}

}  // namespace berth::detail
