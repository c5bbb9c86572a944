// Table lookup of 4-bit codes in vector registers, which compilers do not vectorize themselves.
#pragma once

#include <berth/detail/backend/cpu/simd.hpp>
#include <berth/detail/math/codes.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
namespace berth::detail {

/// The 16 values of one block, as `T`. `look_up` fills a vector from the codes of its first value.
template <cpu_isa Isa, class T>
struct nibble_table;

BERTH_SIMD pack<float, 16> values_of_block(const nibble_codes& from, float scale) {
  return rounded_to(from.rounding, generate<16>([&](int k) { return from.levels[k] * scale; }));
}

template <>
struct nibble_table<cpu_isa::avx2, float> {
  using floats = simd<cpu_isa::avx2>::floats;
  using words = simd<cpu_isa::avx2>::words;
  floats low, high;

  BERTH_AVX2 void set(const nibble_codes& from, float scale) {
    const auto values = values_of_block(from, scale);
    load_vector(low, values.lanes);
    load_vector(high, values.lanes + 8);
  }

  BERTH_AVX2 void look_up(words& to, const u8* codes) const {
    using ints = int __attribute__((vector_size(32)));
    u32 word = 0;
    std::memcpy(&word, codes, sizeof word);
    const auto index =
        reinterpret_cast<ints>((words{} + word) >> words{4, 0, 12, 8, 20, 16, 28, 24});
    const auto upper = reinterpret_cast<floats>(reinterpret_cast<words>(index) << 28);
    to = reinterpret_cast<words>(__builtin_ia32_blendvps256(
        __builtin_ia32_permvarsf256(low, index), __builtin_ia32_permvarsf256(high, index), upper));
  }
};

template <>
struct nibble_table<cpu_isa::avx512, float> {
  floats16 values;

  BERTH_AVX512 void set(const nibble_codes& from, float scale) {
    floats16 found;
    load_vector(found, from.levels);
    found *= scale;
    if (from.rounding == dtype::bf16) {
      const auto bits = reinterpret_cast<words16>(found);
      found = reinterpret_cast<floats16>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
    } else if (from.rounding != dtype::f32) {
      load_vector(found, values_of_block(from, scale).lanes);
    }
    values = found;
  }

  /// Each lane gets its byte, and then shifts its nibble down.
  BERTH_AVX512 void look_up(words16& to, const u8* codes) const {
    const words16 bytes{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
    const words16 shifts{4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0};
    words16 found;
    asm("vpbroadcastq %1, %0; vpshufb %2, %0, %0; vpsrlvd %3, %0, %0; vpermps %4, %0, %0"
        : "=&v"(found)
        : "m"(*reinterpret_cast<const u8(*)[8]>(codes)), "v"(bytes), "v"(shifts), "v"(values));
    to = found;
  }
};

template <>
struct nibble_table<cpu_isa::avx512, bf16> {
  words16 values;  ///< twice, so that an index's fifth bit does not matter

  BERTH_AVX512 void set(const nibble_codes& from, float scale) {
    floats16 found;
    load_vector(found, from.levels);
    found *= scale;
    if (from.rounding == dtype::f16) load_vector(found, values_of_block(from, scale).lanes);
    round_to_bf16(values, found, found);
  }

  BERTH_AVX512 void look_up(words16& to, const u8* codes) const {
    const words16 bytes = words16{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001;
    words16 index;
    asm("vbroadcasti32x4 %1, %0; vpshufb %2, %0, %0; vpsrlvw %3, %0, %0"
        : "=&v"(index)
        : "m"(*reinterpret_cast<const u8(*)[16]>(codes)), "v"(bytes), "v"(words16{} + 4));
    look_up_halves(to, values, index);
  }
};

/// Writes `count` values of one block, which are a multiple of 8.
BERTH_AVX2 inline void look_up_nibbles(float* to, const nibble_codes& from, i64 first, int count,
                                       float scale) {
  nibble_table<cpu_isa::avx2, float> table;
  table.set(from, scale);
  for (int at = 0; at < count; at += 8) {
    simd<cpu_isa::avx2>::words values;
    table.look_up(values, from.codes + (first + at) / 2);
    store_vector(to + at, values);
  }
}

}  // namespace berth::detail
#endif
