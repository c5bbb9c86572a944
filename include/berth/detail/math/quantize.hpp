// The arithmetic of the quantized formats. The order of operations is that of the tools that write
// them, because it decides the last bit.
#pragma once

#include <berth/base/element.hpp>
#include <berth/detail/math/pack.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

using u8 = std::uint8_t;
using u16 = std::uint16_t;

inline constexpr float largest_e4m3 = 448;

/// FP8 e4m3: bias 7, no infinities, NaN at 0x7F and 0xFF.
BERTH_HOST_DEVICE inline float from_e4m3(u32 code) {
  const u32 size = code & 0x7FU;
  const u32 normal = pick(size == 0x7FU, 0x7FC00000U, (size << 20) + (120U << 23));
  const auto subnormal = same_bits<u32>(static_cast<float>(static_cast<int>(size)) * 0x1p-9F);
  return same_bits<float>((code & 0x80U) << 24 | pick(size < 8, subnormal, normal));
}

/// Rounds to nearest, ties to even, and saturates.
BERTH_HOST_DEVICE inline u32 to_e4m3(float value) {
  const auto size = same_bits<u32>(pick(fabsf(value) < largest_e4m3, fabsf(value), largest_e4m3));
  const u32 normal = (size - (120U << 23) + 0x7FFFFU + (size >> 20 & 1)) >> 20;
  // Floats near 2^14 are spaced like e4m3's subnormals, so the addition does the rounding.
  const u32 subnormal = same_bits<u32>(same_bits<float>(size) + 0x1p14F) - (141U << 23);
  return (same_bits<u32>(value) >> 24 & 0x80U) | pick(size < (121U << 23), subnormal, normal);
}

/// LLM.int8: `scale` is the row's largest magnitude.
BERTH_HOST_DEVICE inline float from_int8(u32 code, float scale) {
  return static_cast<float>(static_cast<int>(code ^ 0x80U) - 128) * scale * (1.0F / 127);
}

/// Rounds a value in [-127, 127] to nearest, ties to even.
BERTH_HOST_DEVICE inline u32 to_int8(float value) {
  // Clamping also keeps the caller's product from being fused with the addition.
  const float clamped = pick(value < 127, pick(value > -127, value, -127.0F), 127.0F);
  return same_bits<u32>(clamped + 0x1.8p23F) & 0xFFU;
}

/// Value `at` of 4-bit codes: an even one is in the high half of its byte.
BERTH_HOST_DEVICE inline u32 nibble(const u8* codes, i64 at) {
  return u32{codes[at >> 1]} >> (at % 2 == 0 ? 4 : 0) & 15U;
}

/// Value `lane` of the eight in a little-endian word.
BERTH_HOST_DEVICE constexpr u32 nibble(u32 word, int lane) { return word >> 4 * (lane ^ 1) & 15U; }

/// A block's scale under double quantization.
BERTH_HOST_DEVICE inline float nested_scale(float level, float outer_scale, float offset) {
  return rounded_product(level, outer_scale) + offset;
}

/// The values that `type` would hold.
template <int Width>
BERTH_HOST_DEVICE pack<float, Width> rounded_to(dtype type, const pack<float, Width>& values) {
  if (type == dtype::bf16) return each([](float v) { return static_cast<float>(bf16(v)); }, values);
  if (type == dtype::f16) return each([](float v) { return static_cast<float>(f16(v)); }, values);
  return values;
}

/// Finds the nearest of 16 levels without a branch: each bound that a value passes adds a step.
struct level_finder {
  float bounds[15];  ///< midway between neighbouring levels, ascending
  u32 steps[15];
  u32 lowest;  ///< the code of the lowest level

  template <int Width>
  BERTH_HOST_DEVICE pack<u32, Width> operator()(const pack<float, Width>& values) const {
    auto codes = generate<Width>([&](int) { return lowest; });
    BERTH_UNROLL
    for (int k = 0; k < 15; ++k) {
      BERTH_UNROLL
      for (int lane = 0; lane < Width; ++lane)
        codes[lane] += pick(values[lane] > bounds[k], steps[k], 0U);
    }
    return codes;
  }
};

}  // namespace berth::detail
