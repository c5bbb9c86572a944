// The kernels of routers and experts.
#pragma once

#include <berth/detail/backend/cuda/unpack_experts.cuh>

namespace berth::detail {

BERTH_REGISTRATION void register_expert_kernels() {
  register_kernels<route_kernel, route_backward_kernel, balance_kernel, dispatch_kernel,
                   dispatch_offsets_kernel, combine_kernel, expert_addresses_kernel,
                   sum_blocks_kernel, expert_gate_kernel, expert_gate_backward_kernel>();
  register_launcher<unpack_experts_kernel, unpack_experts::launch>();
}

}  // namespace berth::detail
