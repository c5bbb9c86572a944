// Eight floats, which the host's compiler keeps in a vector register. Loops over a `pack` vectorise
// too, but a kernel with a dozen running sums cannot leave it to chance that they stay out of
// memory.
#pragma once

#include <berth/detail/math/quantize.hpp>

#include <cstring>

namespace berth::detail {

/// Vectors are passed only by reference, since their calling convention depends on the processor.
struct octet {
#ifdef __CUDA_ARCH__
  using floats = pack<float, 8>;
#else
  using floats = float __attribute__((vector_size(32)));
  using ints = int __attribute__((vector_size(32)));
  using words = u32 __attribute__((vector_size(32)));
#endif

  floats lanes;

  /// On a GPU, `from` is a multiple of 16 bytes.
  BERTH_INLINE void load(const float* from) {
#ifdef __CUDA_ARCH__
    const auto* halves = reinterpret_cast<const float4*>(from);
    lanes = same_bits<floats>(pack<float4, 2>{halves[0], halves[1]});
#else
    std::memcpy(&lanes, from, sizeof lanes);
#endif
  }

  BERTH_INLINE void assign(const float* values) { std::memcpy(&lanes, values, sizeof lanes); }

#ifndef __CUDA_ARCH__
  BERTH_INLINE void load(const bf16* from) {
    words bits;
    widen(bits, from);
    lanes = reinterpret_cast<floats>(bits << 16);
  }

  /// As `f16` converts.
  BERTH_INLINE void load(const f16* from) {
    words bits;
    widen(bits, from);
    const auto size = reinterpret_cast<ints>(bits & 0x7FFF);
    const ints normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
    const auto subnormal = reinterpret_cast<ints>(__builtin_convertvector(size, floats) * 0x1p-24F);
    lanes = reinterpret_cast<floats>((bits & 0x8000) << 16 |
                                     reinterpret_cast<words>(size < 0x400 ? subnormal : normal));
  }

  BERTH_INLINE static void widen(words& to, const void* from) {
    std::uint16_t __attribute__((vector_size(16))) bits;
    std::memcpy(&bits, from, sizeof bits);
    to = words{bits[0], bits[1], bits[2], bits[3], bits[4], bits[5], bits[6], bits[7]};
  }

  /// The products are rounded to the type `through`.
  BERTH_INLINE void scale(float factor, dtype through) {
    lanes *= factor;
    if (through == dtype::f32) return;
    pack<float, 8> values;
    std::memcpy(values.lanes, &lanes, sizeof lanes);
    assign(rounded_to(through, values).lanes);
  }

  /// Lane i becomes entry `nibble(word, i)` of a table of 16.
  BERTH_INLINE void look_up(u32 word, const octet& low, const octet& high) {
    const words index =
        words{word, word, word, word, word, word, word, word} >> words{4, 0, 12, 8, 20, 16, 28, 24};
#ifdef __clang__
    lanes = reinterpret_cast<ints>(index << 28) < 0 ? __builtin_shufflevector(high.lanes, index)
                                                    : __builtin_shufflevector(low.lanes, index);
#else
    lanes = __builtin_shuffle(low.lanes, high.lanes, index);
#endif
  }
#endif
};

/// A running sum of products.
class octet_sum {
 public:
#ifdef __CUDA_ARCH__
  BERTH_INLINE void add(const octet& a, const octet& b) {
    BERTH_UNROLL
    for (int lane = 0; lane < 8; ++lane) sum_ += a.lanes[lane] * b.lanes[lane];
  }
  BERTH_INLINE float total() const { return sum_; }

 private:
  float sum_ = 0;
#else
  BERTH_INLINE void add(const octet& a, const octet& b) { sum_ += a.lanes * b.lanes; }
  BERTH_INLINE float total() const {
    using half = float __attribute__((vector_size(16)));
    const half four =
        half{sum_[0], sum_[1], sum_[2], sum_[3]} + half{sum_[4], sum_[5], sum_[6], sum_[7]};
    return (four[0] + four[2]) + (four[1] + four[3]);
  }

 private:
  octet::floats sum_{};
#endif
};

}  // namespace berth::detail
