// The kernels of quantized weights. The dequantizers here store 16 bytes at a time, and take the
// block sizes that checkpoints have. `dequantize_plan` says which jobs each one takes.
#pragma once

#include <berth/detail/backend/cuda/code_reader.cuh>
#include <berth/detail/backend/cuda/decoding_plans.hpp>
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/quantize.hpp>

#include <bit>

namespace berth::detail::dequantizer {

using plan = dequantize_plan;

/// A whole matrix of table codes. Word `w` is in block `w >> block_shift`, and block `b` in outer
/// block `b >> outer_shift`. The 16 levels sit in 16 banks of shared memory, so look-ups never
/// conflict. With `Halves`, a row may end in the middle of a word, so each half is stored by
/// itself.
template <class T, bool Nested, bool Halves = false>
__global__ void __launch_bounds__(plan::threads)
    flat(const __grid_constant__ dequantize_kernel job, int block_shift, int outer_shift) {
  const nibble_codes& from = job.from.nibbles;
  __shared__ float levels[16];
  if (threadIdx.x < 16) levels[threadIdx.x] = from.levels[threadIdx.x];
  const i64 words = job.rows * job.columns >> 3;
  const i64 first = i64{blockIdx.x} * plan::threads * plan::packs + threadIdx.x;
  u32 word[plan::packs];
  float scale[plan::packs];
  BERTH_UNROLL
  for (int k = 0; k < plan::packs; ++k) {
    // Clamped rather than skipped, so that all loads are in flight at once.
    const i64 at = smaller(first + i64{k} * plan::threads, words - 1);
    const i64 block = at >> block_shift;
    word[k] = reinterpret_cast<const u32*>(from.codes)[at];
    scale[k] = from.scale_of<Nested>(block, block >> outer_shift);
  }
  __syncthreads();
  BERTH_UNROLL
  for (int k = 0; k < plan::packs; ++k) {
    const i64 at = first + i64{k} * plan::threads;
    auto values = generate<8>([&](int lane) { return levels[nibble(word[k], lane)] * scale[k]; });
    if (from.rounding != dtype_of<T>) values = rounded_to(from.rounding, values);
    // Where this group of 2^shift values goes.
    const auto address = [&](i64 group, int shift) {
      const u32 row = static_cast<u32>(group) / static_cast<u32>(job.columns >> shift);
      return job.out.first.as<T>() + ((group << shift) + row * (job.out.stride - job.columns));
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

/// Any window of a matrix or of a uniform stack.
template <weight_coding Coding, class T>
__global__ void __launch_bounds__(plan::threads)
    windowed(const __grid_constant__ dequantize_kernel job, u32 blocks_per_slot) {
  using reader_type = code_reader<Coding>;
  const stack_window& window = job.window;
  const u32 slot = blockIdx.x / blocks_per_slot;
  const i64 expert = window.expert_of(slot);
  if (expert < 0) return;
  const reader_type reader(job.from.of<typename reader_type::codes_type>(expert), job.columns);
  const auto in_row = static_cast<u32>(window.size.columns / 8);
  const u32 count = static_cast<u32>(window.size.rows) * in_row;
  const u32 first = blockIdx.x % blocks_per_slot * plan::threads * plan::packs + threadIdx.x;

  typename reader_type::pack_codes codes[plan::packs];
  typename reader_type::stored_scale scales[plan::packs];
  T* to[plan::packs];
  BERTH_UNROLL
  for (u32 k = 0; k < plan::packs; ++k) {
    const u32 item = smaller(first + k * plan::threads, count - 1);
    const u32 row = item / in_row, column = item % in_row;
    const code_row from = reader.row_at(static_cast<u32>(window.top) + row);
    const u32 at = static_cast<u32>(window.left / 8) + column;
    codes[k] = __ldg(reader.address(from, at));
    scales[k] = reader.load_scale(from, at);
    to[k] =
        job.out.first.as<T>() + (slot * window.size.rows + row) * job.out.stride + 8 * i64{column};
  }
  __syncthreads();
  BERTH_UNROLL
  for (u32 k = 0; k < plan::packs; ++k) {
    const auto values =
        rounded_for<T>(reader.rounding(), reader.values(codes[k], reader.scale_of(scales[k])));
    if (first + k * plan::threads < count) store_eight(to[k], values);
  }
}

template <class T>
auto flat_for(bool nested, bool halves) {
  if (halves) return nested ? flat<T, true, true> : flat<T, false, true>;
  return nested ? flat<T, true> : flat<T, false>;
}

template <class T>
auto windowed_for(weight_coding coding) {
  switch (coding) {
    case weight_coding::int8: return windowed<weight_coding::int8, T>;
    case weight_coding::e4m3: return windowed<weight_coding::e4m3, T>;
    case weight_coding::affine4: return windowed<weight_coding::affine4, T>;
    case weight_coding::affine8: return windowed<weight_coding::affine8, T>;
    case weight_coding::indexed4: return windowed<weight_coding::indexed4, T>;
    default: return windowed<weight_coding::nibbles, T>;
  }
}

template <class T>
bool launch_as(cuda_device& target, const dequantize_kernel& job) {
  const i64 blocks = plan::blocks_per_slot(job);
  if (plan::takes_flat(job)) {
    const nibble_codes& from = job.from.nibbles;
    launch_kernel(target, flat_for<T>(from.scale_levels != nullptr, plan::splits_words(job)),
                  {blocks, plan::threads}, job, std::countr_zero(static_cast<u64>(from.block / 8)),
                  std::countr_zero(static_cast<u64>(from.outer_block)));
    return true;
  }
  if (!plan::takes(job)) return false;
  launch_kernel(target, windowed_for<T>(job.from.coding),
                {job.window.slots * blocks, plan::threads}, job, static_cast<u32>(blocks));
  return true;
}

/// Returns false for the sizes that only the generic kernel takes.
inline bool launch(cuda_device& target, const dequantize_kernel& job) {
  if (job.out.first.type == dtype::bf16) return launch_as<bf16>(target, job);
  if (job.out.first.type == dtype::f16) return launch_as<f16>(target, job);
  return launch_as<float>(target, job);
}

}  // namespace berth::detail::dequantizer

namespace berth::detail {

BERTH_REGISTRATION void register_quant_kernels() {
  register_kernels<quantize_kernel, quantize_scales_kernel>();
  register_launcher<dequantize_kernel, dequantizer::launch>();
}

}  // namespace berth::detail
