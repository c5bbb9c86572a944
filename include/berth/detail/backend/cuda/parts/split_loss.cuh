// The kernels of the vocabulary-parallel losses.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/split_loss.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_split_loss_kernels() {
  register_kernels<summarise_shard_kernel, shard_gradient_kernel, share_offsets_kernel,
                   summarise_epilogue_kernel, merge_shards_kernel>();
}

}  // namespace berth::detail
