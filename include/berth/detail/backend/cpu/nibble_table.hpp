// Table lookup of 4-bit codes in vector registers, which compilers do not vectorize themselves.
#pragma once

#include <berth/detail/backend/cpu/simd.hpp>
#include <berth/detail/math/codes.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
namespace berth::detail {

using floats8 = simd<cpu_isa::avx2>::floats;
using words8 = simd<cpu_isa::avx2>::words;
using words4 = simd<cpu_isa::baseline>::words;

/// Each lane gets a code in its low four bits, and others above them.
BERTH_AVX2 inline void load_nibbles(words8& to, const u8* codes) {
  u32 word = 0;
  std::memcpy(&word, codes, sizeof word);
  to = (words8{} + word) >> words8{4, 0, 12, 8, 20, 16, 28, 24};
}

BERTH_AVX512 inline void load_nibbles(words16& to, const u8* codes) {
  const words16 bytes{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
  const words16 shifts{4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0};
  words16 found;
  asm("vpbroadcastq %1, %0; vpshufb %2, %0, %0; vpsrlvd %3, %0, %0"
      : "=&v"(found)
      : "m"(*reinterpret_cast<const u8(*)[8]>(codes)), "v"(bytes), "v"(shifts));
  to = found;
}

// Every processor with AVX2 has the conversions of F16C.

BERTH_AVX2 inline void round_through_f16(floats8& values) {
  floats8 result = values;
  words4 halves;
  asm("vcvtps2ph $0, %0, %1; vcvtph2ps %1, %0" : "+x"(result), "=x"(halves));
  values = result;
}

BERTH_AVX512 inline void round_through_f16(floats16& values) {
  floats16 result = values;
  words8 halves;
  asm("vcvtps2ph $0, %0, %1; vcvtph2ps %1, %0" : "+v"(result), "=v"(halves));
  values = result;
}

/// `rounded_to` for a vector.
template <cpu_isa Isa>
BERTH_SIMD void round_through(dtype type, typename simd<Isa>::floats& values) {
  if (type == dtype::f16) {
    round_through_f16(values);
  } else if (type == dtype::bf16) {
    const auto bits = reinterpret_cast<simd<Isa>::words>(values);
    const auto rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    // NOLINTNEXTLINE(misc-redundant-expression): a NaN's payload could carry into its sign
    values = values == values ? reinterpret_cast<simd<Isa>::floats>(rounded) : values;
  }
}

/// `round_to_bf16` that keeps subnormals.
BERTH_AVX512 inline void round_exactly(words16& to, const floats16& low, const floats16& high) {
  u16 tiny_low = 0, tiny_high = 0;
  asm("vfpclassps $32, %1, %0" : "=k"(tiny_low) : "v"(low));
  asm("vfpclassps $32, %1, %0" : "=k"(tiny_high) : "v"(high));
  if ((tiny_low | tiny_high) == 0) [[likely]]
    return round_to_bf16(to, low, high);
  const auto halves = generate<32>([&](int i) { return bf16(i < 16 ? low[i] : high[i - 16]); });
  load_vector(to, halves.lanes);
}

/// A block's code k stands for levels[k] * scale.
struct block_levels {
  const float* levels;
  float scale;
};

/// The 16 values of one block, as `T`. `look_up` fills a vector from the codes of its first value.
template <cpu_isa Isa, class T>
struct nibble_table;

template <>
struct nibble_table<cpu_isa::avx2, float> {
  floats8 low, high;

  BERTH_AVX2 void set(block_levels block, dtype rounding) {
    load_vector(low, block.levels);
    load_vector(high, block.levels + 8);
    low *= block.scale;
    high *= block.scale;
    round_through<cpu_isa::avx2>(rounding, low);
    round_through<cpu_isa::avx2>(rounding, high);
  }

  BERTH_AVX2 void look_up(words8& to, const u8* codes) const {
    using ints = int __attribute__((vector_size(32)));
    words8 found;
    load_nibbles(found, codes);
    const auto index = reinterpret_cast<ints>(found);
    to = reinterpret_cast<words8>(__builtin_ia32_blendvps256(
        __builtin_ia32_permvarsf256(low, index), __builtin_ia32_permvarsf256(high, index),
        reinterpret_cast<floats8>(found << 28)));
  }
};

template <>
struct nibble_table<cpu_isa::avx512, float> {
  floats16 values;

  BERTH_AVX512 void set(block_levels block, dtype rounding) {
    load_vector(values, block.levels);
    values *= block.scale;
    round_through<cpu_isa::avx512>(rounding, values);
  }

  BERTH_AVX512 void look_up(words16& to, const u8* codes) const {
    words16 index, found;
    load_nibbles(index, codes);
    asm("vpermps %2, %1, %0" : "=v"(found) : "v"(index), "v"(values));
    to = found;
  }
};

template <>
struct nibble_table<cpu_isa::avx512, bf16> {
  words16 values;  ///< two tables, between which an index's fifth bit chooses

  BERTH_AVX512 static void scale(floats16& to, block_levels block, dtype rounding) {
    load_vector(to, block.levels);
    to *= block.scale;
    if (rounding == dtype::f16) round_through_f16(to);
  }

  /// With `Pair`, a vector's first 16 values are of one block, and the others of the next.
  template <bool Pair = false>
  BERTH_AVX512 void look_up(words16& to, const u8* codes) const {
    const words16 counting{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words16 index;
    asm("vbroadcasti32x4 %1, %0; vpshufb %2, %0, %0; vpsrlvw %3, %0, %0"
        : "=&v"(index)
        : "m"(*reinterpret_cast<const u8(*)[16]>(codes)), "v"(counting * 0x10001),
          "v"(words16{} + 4));
    if constexpr (Pair) index = (index & 0xF000F) | (counting >> 3) * 0x100010;
    look_up_halves(to, values, index);
  }
};

}  // namespace berth::detail
#endif
