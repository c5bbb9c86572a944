// Explicit SIMD types, for loops whose accumulators must stay in registers. Other loops are left to
// the vectorizer. Vectors are passed only by reference, since their calling convention depends on
// the instruction set. Single instructions are inline assembly, since <immintrin.h> would slow
// every user's build.
#pragma once

#include <berth/detail/backend/cpu/isa.hpp>
#include <berth/detail/math/pack.hpp>

#include <cstring>

// Forces inlining, so that a function is compiled for its caller's instruction set.
#define BERTH_SIMD [[gnu::always_inline]] inline

#ifndef __CUDA_ARCH__
namespace berth::detail {

template <cpu_isa Isa>
struct simd;

template <>
struct simd<cpu_isa::baseline> {
  static constexpr int lanes = 4, registers = 16;
  using floats = float __attribute__((vector_size(16)));
  using words = u32 __attribute__((vector_size(16)));
};

template <>
struct simd<cpu_isa::avx2> {
  static constexpr int lanes = 8, registers = 16;
  using floats = float __attribute__((vector_size(32)));
  using words = u32 __attribute__((vector_size(32)));
};

template <>
struct simd<cpu_isa::avx512> {
  static constexpr int lanes = 16, registers = 32;
  using floats = float __attribute__((vector_size(64)));
  using words = u32 __attribute__((vector_size(64)));
};

using floats16 = simd<cpu_isa::avx512>::floats;
using words16 = simd<cpu_isa::avx512>::words;

template <class Vector>
BERTH_SIMD void load_vector(Vector& to, const void* from) {
  std::memcpy(&to, from, sizeof to);
}

template <class Vector>
BERTH_SIMD void store_vector(void* to, const Vector& from) {
  std::memcpy(to, &from, sizeof from);
}

// One overload per instruction set: without the target attribute, GCC fills the lanes one by one.
inline void broadcast(simd<cpu_isa::baseline>::words& to, u32 word) {
  to = simd<cpu_isa::baseline>::words{} + word;
}
BERTH_AVX2 inline void broadcast(simd<cpu_isa::avx2>::words& to, u32 word) {
  to = simd<cpu_isa::avx2>::words{} + word;
}
BERTH_AVX512 inline void broadcast(words16& to, u32 word) { to = words16{} + word; }

/// Loads bf16 values as a vector of floats.
inline void load_widened(simd<cpu_isa::baseline>::words& to, const bf16* from) {
  to = simd<cpu_isa::baseline>::words{from[0].bits, from[1].bits, from[2].bits, from[3].bits} << 16;
}

/// Each group of four lanes becomes the sums of its two pairs in `a`, and then those in `b`.
template <class Floats>
BERTH_SIMD void add_pairs(Floats& to, const Floats& a, const Floats& b) {
  if constexpr (sizeof(Floats) == 16) {
    to = __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
  } else if constexpr (sizeof(Floats) == 32) {
    to = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
         __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  } else {
    to = __builtin_shufflevector(a, b, 0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30) +
         __builtin_shufflevector(a, b, 1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29, 31);
  }
}

/// Adds up the lanes of each of four vectors.
template <class Floats>
BERTH_SIMD void store_totals(float* to, const Floats (&four)[4]) {
  constexpr int lanes = sizeof(Floats) / sizeof(float);
  Floats first, second, sums;
  add_pairs(first, four[0], four[1]);
  add_pairs(second, four[2], four[3]);
  add_pairs(sums, first, second);
  simd<cpu_isa::baseline>::floats all{sums[0], sums[1], sums[2], sums[3]};
  if constexpr (lanes >= 8) all += __builtin_shufflevector(sums, sums, 4, 5, 6, 7);
  if constexpr (lanes == 16) {
    all += __builtin_shufflevector(sums, sums, 8, 9, 10, 11) +
           __builtin_shufflevector(sums, sums, 12, 13, 14, 15);
  }
  store_vector(to, all);
}

#ifdef __x86_64__
BERTH_AVX2 inline void load_widened(simd<cpu_isa::avx2>::words& to, const bf16* from) {
  simd<cpu_isa::avx2>::words bits;
  asm("vpmovzxwd %1, %0" : "=x"(bits) : "m"(*reinterpret_cast<const bf16(*)[8]>(from)));
  to = bits << 16;
}

BERTH_AVX512 inline void load_widened(words16& to, const bf16* from) {
  words16 bits;
  asm("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*reinterpret_cast<const bf16(*)[16]>(from)));
  to = bits << 16;
}

// These two need `cpu_isa::avx512_bf16`, and flush subnormals to zero.

/// Adds to each lane the two products of its pairs of bf16.
BERTH_AVX512 inline void add_bf16_products(floats16& sums, const words16& a, const words16& b) {
  floats16 result = sums;
  asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sums = result;
}

/// 32 bf16, rounded to nearest even: those of `low`, and then those of `high`.
BERTH_AVX512 inline void round_to_bf16(words16& to, const floats16& low, const floats16& high) {
  words16 result;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(result) : "v"(low), "v"(high));
  to = result;
}

/// Each 16-bit lane becomes the entry of `table` that the low 5 bits of its `index` name.
BERTH_AVX512 inline void look_up_halves(words16& to, const words16& table, const words16& index) {
  words16 result;
  asm("vpermw %1, %2, %0" : "=v"(result) : "v"(table), "v"(index));
  to = result;
}
#else
void load_widened(words16& to, const bf16* from);
void add_bf16_products(floats16& sums, const words16& a, const words16& b);
void round_to_bf16(words16& to, const floats16& low, const floats16& high);
void look_up_halves(words16& to, const words16& table, const words16& index);
#endif

/// Writes 32 floats as bf16.
BERTH_SIMD void round_run(bf16* to, const float* from) {
  floats16 low, high;
  load_vector(low, from);
  load_vector(high, from + 16);
  words16 rounded;
  round_to_bf16(rounded, low, high);
  store_vector(to, rounded);
}

/// Stores 32 values with the lower and upper 16 interleaved.
BERTH_SIMD void store_interleaved(bf16* to, const words16& halves) {
  const words16 counting{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  words16 mixed;
  look_up_halves(mixed, halves, counting * 0x10001 + 0x100000);
  store_vector(to, mixed);
}

/// Writes 16 pairs: each of the values at `from`, with the one that is `distance` further on.
BERTH_SIMD void interleave(bf16* to, const bf16* from, i64 distance) {
  simd<cpu_isa::avx2>::words low, high;
  load_vector(low, from);
  load_vector(high, from + distance);
  store_interleaved(
      to, __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
}

/// Like `interleave`, but rounds floats to bf16.
BERTH_SIMD void round_interleaved(bf16* to, const float* from, i64 distance) {
  floats16 low, high;
  load_vector(low, from);
  load_vector(high, from + distance);
  words16 rounded;
  round_to_bf16(rounded, low, high);
  store_interleaved(to, rounded);
}

/// The elements in a 32-bit lane. A loop multiplies floats, or pairs of bf16.
template <class T>
inline constexpr int per_word = 4 / static_cast<int>(sizeof(T));

/// The instruction set that a loop over `T` needs.
template <class T>
inline constexpr cpu_isa isa_for = std::is_same_v<T, bf16> ? cpu_isa::avx512 : cpu_isa::baseline;

/// sums += a * b, whose lanes hold `T`.
template <class T, class Floats, class Words>
BERTH_SIMD void add_products(Floats& sums, const Words& a, const Words& b) {
  if constexpr (std::is_same_v<T, bf16>)
    add_bf16_products(sums, a, b);
  else
    sums += reinterpret_cast<Floats>(a) * reinterpret_cast<Floats>(b);
}

}  // namespace berth::detail
#endif
