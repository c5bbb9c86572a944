// The kernels of generation. Skinny GEMMs with plain weights go to cuBLAS.
#pragma once

#include <berth/detail/backend/cuda/cache_attention.cuh>
#include <berth/detail/backend/cuda/few_rows.cuh>
#include <berth/detail/backend/cuda/sample.cuh>
#include <berth/detail/backend/kernels/penalties.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_decoding_kernels() {
  register_kernels<cache_store_kernel, penalize_kernel, record_tokens_kernel>();
  register_launcher<cache_attention_kernel, split_kv::launch>();
  register_launcher<merge_splits_kernel, split_kv::launch_merge>();
  register_launcher<few_rows_kernel, few_rows::launch>();
  register_launcher<sample_kernel, sampler::launch>();
}

}  // namespace berth::detail
