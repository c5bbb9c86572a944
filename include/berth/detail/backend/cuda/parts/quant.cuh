// The kernels of quantized weights.
#pragma once

#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/quantize.hpp>

#include <bit>

namespace berth::detail {

// 4-bit dequantization for blocks whose size is a power of two, as all of bitsandbytes' are.

inline constexpr int nibble_threads = 256;
inline constexpr int nibble_words = 4;  ///< per thread; each is eight values

/// Word `w` is in block `w >> block_shift`, and block `b` in outer block `b >> outer_shift`. The 16
/// levels sit in 16 banks of shared memory, so look-ups never conflict. With `Halves`, a row may
/// end in the middle of a word, so each half is stored by itself.
template <class T, bool Nested, bool Halves = false>
__global__ void __launch_bounds__(nibble_threads)
    dequantize_words(const __grid_constant__ dequantize_4bit_kernel job, int block_shift,
                     int outer_shift) {
  __shared__ float levels[16];
  if (threadIdx.x < 16) levels[threadIdx.x] = job.from.levels[threadIdx.x];
  const i64 words = job.size.rows * job.size.columns >> 3;
  const i64 first = i64{blockIdx.x} * nibble_threads * nibble_words + threadIdx.x;
  u32 word[nibble_words];
  float scale[nibble_words];
  BERTH_UNROLL
  for (int k = 0; k < nibble_words; ++k) {
    // Clamped rather than skipped, so that all loads are in flight at once.
    const i64 at = smaller(first + i64{k} * nibble_threads, words - 1);
    const i64 block = at >> block_shift;
    word[k] = reinterpret_cast<const u32*>(job.from.codes)[at];
    scale[k] = job.from.scale_of<Nested>(block, block >> outer_shift);
  }
  __syncthreads();
  BERTH_UNROLL
  for (int k = 0; k < nibble_words; ++k) {
    const i64 at = first + i64{k} * nibble_threads;
    auto values = generate<8>([&](int lane) { return levels[nibble(word[k], lane)] * scale[k]; });
    if (job.from.rounding != dtype_of<T>) values = rounded_to(job.from.rounding, values);
    // Where this group of 2^shift values goes.
    const auto address = [&](i64 group, int shift) {
      const u32 row = static_cast<u32>(group) / static_cast<u32>(job.size.columns >> shift);
      return job.out.first.as<T>() + ((group << shift) + row * (job.out.stride - job.size.columns));
    };
    if (at >= words) continue;
    if constexpr (Halves) {
      using four = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      const auto halves =
          same_bits<pack<four, 2>>(each([](float v) { return convert<T>(v); }, values));
      *reinterpret_cast<four*>(address(2 * at, 2)) = halves[0];
      *reinterpret_cast<four*>(address(2 * at + 1, 2)) = halves[1];
    } else {
      store_eight(address(at, 3), values);
    }
  }
}

template <class T>
auto dequantize_words_for(bool nested, bool halves) {
  if (halves) return nested ? dequantize_words<T, true, true> : dequantize_words<T, false, true>;
  return nested ? dequantize_words<T, true> : dequantize_words<T, false>;
}

/// Returns false to leave unsupported sizes to the generic kernel.
inline bool launch_dequantize_4bit(cuda_device& target, const dequantize_4bit_kernel& job) {
  const auto block = static_cast<u64>(job.from.block);
  const auto outer_block = static_cast<u64>(job.from.outer_block);
  const i64 words = job.size.rows * job.size.columns / 8;
  const bool halves = (job.size.columns | job.out.stride) % 8 != 0;
  const bool aligned = (job.size.columns | job.out.stride) % 4 == 0 &&
                       job.size.rows * job.size.columns % 8 == 0 &&
                       reinterpret_cast<std::uintptr_t>(job.out.first.data) % sizeof(uint4) == 0;
  if (!aligned || (halves ? 2 : 1) * words > std::numeric_limits<u32>::max() || block < 8 ||
      !std::has_single_bit(block) || !std::has_single_bit(outer_block)) {
    return false;
  }
  const bool nested = job.from.scale_levels != nullptr;
  const auto kernel = job.out.first.type == dtype::bf16 ? dequantize_words_for<bf16>(nested, halves)
                      : job.out.first.type == dtype::f16
                          ? dequantize_words_for<f16>(nested, halves)
                          : dequantize_words_for<float>(nested, halves);
  launch_kernel(target, kernel,
                {divide_up(words, i64{nibble_threads} * nibble_words), nibble_threads}, job,
                std::countr_zero(block / 8), std::countr_zero(outer_block));
  return true;
}

BERTH_REGISTRATION void register_quant_kernels() {
  register_kernels<dequantize_8bit_kernel, quantize_kernel, quantize_scales_kernel>();
  register_launcher<dequantize_4bit_kernel, launch_dequantize_4bit>();
}

}  // namespace berth::detail
