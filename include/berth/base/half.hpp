// The two 16-bit floating-point types. They have the layout of CUDA's, and need no CUDA header.
#pragma once

#include <berth/base/detail/config.hpp>

namespace berth {

/// bfloat16: float's range with 8 significant bits. Conversion rounds to nearest, ties to even.
struct bf16 {
  bf16() = default;
  BERTH_HOST_DEVICE explicit bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = detail::same_bits<detail::u32>(value);
    const detail::u32 rounded = (wide + 0x7FFFU + (wide >> 16 & 1)) >> 16;
    bits = static_cast<std::uint16_t>(
        detail::pick((wide & 0x7FFFFFFFU) > 0x7F800000U, 0x7FFFU, rounded));
#endif
  }
  BERTH_HOST_DEVICE operator float() const {
    return detail::same_bits<float>(detail::u32{bits} << 16);
  }

  std::uint16_t bits;
};

/// IEEE binary16: 11 significant bits, at most 65504. Conversion rounds to nearest, ties to even.
struct f16 {
  f16() = default;
  BERTH_HOST_DEVICE explicit f16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    using namespace detail;
    const auto wide = same_bits<u32>(value);
    const u32 size = wide & 0x7FFFFFFFU;
    const u32 normal = (size - (112U << 23) + 0xFFFU + (size >> 13 & 1)) >> 13;
    // Floats near 0.5 are spaced like f16's subnormals, so the addition does the rounding.
    const u32 subnormal = same_bits<u32>(same_bits<float>(size) + 0.5F) - (126U << 23);
    const u32 finite = pick(size < (113U << 23), subnormal, normal);
    const u32 special = pick(size > 0x7F800000U, 0x7E00U, 0x7C00U);
    bits = static_cast<std::uint16_t>((wide >> 16 & 0x8000U) |
                                      pick(size < (143U << 23), finite, special));
#endif
  }
  BERTH_HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    using namespace detail;
    const u32 size = bits & 0x7FFFU;
    const u32 normal = (size << 13) + pick(size >= 0x7C00U, 224U << 23, 112U << 23);
    const auto subnormal = same_bits<u32>(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
    return same_bits<float>((bits & 0x8000U) << 16 | pick(size < 0x400U, subnormal, normal));
#endif
  }

  std::uint16_t bits;
};

}  // namespace berth
