// Dequantizes the experts of a stack whose matrices have one format, in whole and aligned packs.
#pragma once

#include <berth/detail/backend/cuda/code_reader.cuh>
#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/cuda/skeleton.cuh>

namespace berth::detail::unpack_experts {

using plan = unpack_experts_plan;

template <weight_coding Coding, class T>
__global__ void __launch_bounds__(plan::threads)
    kernel(const __grid_constant__ unpack_experts_kernel job,
           const typename code_reader<Coding>::codes_type* stack, u32 blocks_per_slot) {
  using reader_type = code_reader<Coding>;
  const u32 slot = blockIdx.x / blocks_per_slot;
  const int expert = job.expert_in[slot];
  if (expert < 0) return;
  const reader_type reader(stack[expert], job.columns);
  const auto in_row = static_cast<u32>(job.window.columns / 8);
  const u32 count = static_cast<u32>(job.window.rows) * in_row;
  const u32 first = blockIdx.x % blocks_per_slot * plan::threads * plan::packs + threadIdx.x;

  typename reader_type::pack_codes codes[plan::packs];
  typename reader_type::stored_scale scales[plan::packs];
  T* to[plan::packs];
  BERTH_UNROLL
  for (u32 k = 0; k < plan::packs; ++k) {
    // Clamped rather than skipped, so that all loads are in flight at once.
    const u32 item = smaller(first + k * plan::threads, count - 1);
    const u32 row = item / in_row, column = item % in_row;
    const code_row from = reader.row_at(static_cast<u32>(job.top) + row);
    const u32 at = static_cast<u32>(job.left / 8) + column;
    codes[k] = __ldg(reader.address(from, at));
    scales[k] = reader.load_scale(from, at);
    to[k] =
        job.out.first.as<T>() + (slot * job.window.rows + row) * job.out.stride + 8 * i64{column};
  }
  __syncthreads();
  BERTH_UNROLL
  for (u32 k = 0; k < plan::packs; ++k) {
    const auto values =
        rounded_for<T>(reader.rounding(), reader.values(codes[k], reader.scale_of(scales[k])));
    if (first + k * plan::threads < count) store_eight(to[k], values);
  }
}

template <weight_coding Coding>
void launch_coded(cuda_device& target, const unpack_experts_kernel& job,
                  const typename code_reader<Coding>::codes_type* stack) {
  const dtype type = job.out.first.type;
  const auto chosen = type == dtype::bf16  ? kernel<Coding, bf16>
                      : type == dtype::f16 ? kernel<Coding, f16>
                                           : kernel<Coding, float>;
  const i64 blocks = plan::blocks_per_slot(job);
  launch_kernel(target, chosen, {job.slots * blocks, plan::threads}, job, stack,
                static_cast<u32>(blocks));
}

/// Returns false to leave other stacks to the generic kernel.
inline bool launch(cuda_device& target, const unpack_experts_kernel& job) {
  if (!plan::takes(job)) return false;
  if (job.nibbles != nullptr)
    launch_coded<weight_coding::nibbles>(target, job, job.nibbles);
  else if (job.like_bytes.integer)
    launch_coded<weight_coding::int8>(target, job, job.bytes);
  else
    launch_coded<weight_coding::e4m3>(target, job, job.bytes);
  return true;
}

}  // namespace berth::detail::unpack_experts
