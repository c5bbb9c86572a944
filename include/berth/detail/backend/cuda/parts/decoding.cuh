// The kernels of generation. cuBLAS multiplies few rows with a plain weight.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/cache.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/backend/kernels/sample.hpp>

namespace berth::detail {

BERTH_REGISTRATION void register_decoding_kernels() {
  register_kernels<cache_store_kernel, cache_attention_kernel, merge_parts_kernel, sample_kernel,
                   one_row_kernel<nibble_reader>, four_rows_kernel<nibble_reader>,
                   one_row_kernel<byte_reader>, four_rows_kernel<byte_reader>>();
}

}  // namespace berth::detail
