// Counter-based random numbers: element i depends on the seed and on i alone, so every device and
// every split of the work generates the same values.
#pragma once

#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// The output function of SplitMix64.
BERTH_HOST_DEVICE constexpr u64 scramble(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

BERTH_HOST_DEVICE constexpr u64 random_bits(u64 seed, u64 index) {
  constexpr u64 golden = 0x9E3779B97F4A7C15ULL;
  return scramble(scramble(seed + golden) + (index + 1) * golden);
}

/// In [0, 1), from the low 24 bits.
BERTH_HOST_DEVICE inline float uniform_from(u64 bits) {
  return static_cast<float>(static_cast<int>(bits & 0xFFFFFF)) * 0x1p-24F;
}

/// The Box-Muller transform.
BERTH_HOST_DEVICE inline float normal_from(u64 bits) {
  const float radius = sqrtf(-2 * logf(1 - uniform_from(bits)));
  const float angle = 6.2831853F * (uniform_from(bits >> 32) - 0.5F);
#ifdef __CUDA_ARCH__
  return radius * __cosf(angle);
#else
  return radius * cosf(angle);
#endif
}

}  // namespace berth::detail
