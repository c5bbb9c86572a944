// Elementary functions for host and device. The host's versions have no branch and no call, so
// loops over them vectorize.
#pragma once

#include <berth/base/half.hpp>

#include <cmath>

namespace berth::detail {

inline constexpr float infinity = __builtin_huge_valf();
inline constexpr float not_a_number = __builtin_nanf("");
inline constexpr float log2_e = 1.4426950408889634F;

/// Within 2 units in the last place. On the host, results below 3e-38 are 0.
BERTH_HOST_DEVICE inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  x = pick(x < -87.3F, -87.3F, pick(x > 88.8F, 88.8F, x));
  // Adding 1.5 * 2^23 leaves round(x / ln 2) in the low bits.
  const auto shifted = same_bits<u32>(x * log2_e + 0x1.8p23F);
  const auto n = static_cast<float>(static_cast<int>(shifted - 0x4B400000U));
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  float p = 1.0F / 5040;
  p = p * r + 1.0F / 720;
  p = p * r + 1.0F / 120;
  p = p * r + 1.0F / 24;
  p = p * r + 1.0F / 6;
  p = p * r + 0.5F;
  p = p * r + 1;
  p = p * r + 1;
  return (p + p) * same_bits<float>((shifted + 126) << 23);  // 2^(n - 1) exists also for n = 128
#endif
}

/// A faster exp, for softmax. It computes 2^(x log2 e), so its error grows with |x|.
BERTH_HOST_DEVICE inline float fast_exponential(float x) {
#ifdef __CUDA_ARCH__
  float power;  // __expf spends three more instructions on subnormal results
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * log2_e));
  return power;
#else
  // The low bits of `shifted` are the result's biased exponent, which is at most infinity's.
  constexpr int zero = 0x4B400000 + 127;
  const int shifted = smaller(same_bits<int>(x * log2_e + (0x1.8p23F + 127)), zero + 128);
  const float r =
      x * log2_e - static_cast<float>(static_cast<int>(static_cast<u32>(shifted) - zero));
  float p = 1.32647273e-3F;  // the minimax polynomial of 2^r for |r| <= 1/2, within 1e-7
  p = p * r + 9.67151299e-3F;
  p = p * r + 5.55073358e-2F;
  p = p * r + 0.240222424F;
  p = p * r + 0.693147004F;
  p = p * r + 1;
  return pick(x < -87.3F, 0.0F, p * same_bits<float>(static_cast<u32>(shifted) << 23));
#endif
}

/// The natural logarithm of a positive, normal number, within 3 units in the last place.
BERTH_HOST_DEVICE inline float logarithm(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  // x = 2^n (1 + f), with 1 + f within a factor of sqrt(2) of 1.
  constexpr u32 root_of_half = 0x3F3504F3;
  const u32 shifted = same_bits<u32>(x) - root_of_half;
  const auto n = static_cast<float>(static_cast<int>(shifted) >> 23);
  const float f = same_bits<float>((shifted & 0x7FFFFFU) + root_of_half) - 1;
  const float r = f / (2 + f), s = r * r;  // log(1 + f) = 2 atanh(r)
  return n * 0.693147181F + r * (2 + s * (2.0F / 3 + s * (0.4F + s * (2.0F / 7 + s * (2.0F / 9)))));
#endif
}

/// 1 / (1 + e^-x)
BERTH_HOST_DEVICE inline float logistic(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + exponential(-x));
#endif
}

BERTH_HOST_DEVICE inline float hyperbolic_tangent(float x) {
  // Near 0 the closed form cancels, so the Taylor series takes over.
  const float s = x * x;
  const float series =
      x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
  return pick(s < 0.09F, series, copysignf(1 - 2 * logistic(-2 * fabsf(x)), x));
}

/// The standard normal distribution's CDF, which keeps its relative accuracy in the lower tail.
BERTH_HOST_DEVICE inline float normal_cdf(float x) {
#ifdef __CUDA_ARCH__
  return 0.5F * erfcf(-0.70710678F * x);
#else
  // erfc(z) = t exp(p(t) - z^2) with t = 2 / (2 + z), where p is a fit within 5e-8 up to z = 9.8.
  const float t = 2 / (2 + 0.70710678F * fabsf(x)), u = t - 0.5F;
  float p = 0.142922825F;
  p = p * u - 0.0267064812F;
  p = p * u - 0.262299612F;
  p = p * u + 0.107941619F;
  p = p * u + 0.279412544F;
  p = p * u - 0.157604634F;
  p = p * u - 0.375068106F;
  p = p * u + 0.189365217F;
  p = p * u + 1.34528553F;
  p = p * u - 0.671794058F;
  const float tail = 0.5F * t * exponential(p - 0.5F * x * x);
  return pick(x > 0, 1 - tail, tail);
#endif
}

/// 1 / sqrt(x), within 2 units in the last place. The host's sqrtf is a call, as it may set errno.
BERTH_HOST_DEVICE inline float inverse_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  const bool tiny = x < 0x1p-100F;
  const float normal = x * pick(tiny, 0x1p48F, 1.0F);
  // Halving the exponent is within 4%, and each of Newton's steps squares the error.
  auto y = same_bits<float>(0x5F375A86U - (same_bits<u32>(normal) >> 1));
  y *= 1.5F - 0.5F * (normal * y * y);
  y *= 1.5F - 0.5F * (normal * y * y);
  y += y * (0.5F - 0.5F * (normal * y * y));
  y = pick(x == infinity, 0.0F, y * pick(tiny, 0x1p24F, 1.0F));
  return pick(x > 0, y, pick(x == 0, copysignf(infinity, x), not_a_number));
#endif
}

/// Within 3 units in the last place, and on the host without a call.
BERTH_HOST_DEVICE inline float square_root(float x) {
#ifdef __CUDA_ARCH__
  return sqrtf(x);
#else
  return pick(x == 0, x, pick(x == infinity, x, x * inverse_root(x)));
#endif
}

inline constexpr float largest_moderate_angle = 32768;

/// sin(x + quarters * pi / 2), for |x| up to `largest_moderate_angle`.
BERTH_HOST_DEVICE inline float moderate_sine(float x, u32 quarters) {
  // As in `exponential`, the low bits are the nearest whole number of quarter turns.
  const auto shifted = same_bits<u32>(x * 0.636619772F + 0x1.8p23F);
  const auto turns = static_cast<float>(static_cast<int>(shifted - 0x4B400000U));
  // Pi / 2 in four parts, of which the first three are so short that their products are exact.
  float r = x - turns * 1.5703125F;
  r -= turns * 4.8351287841796875e-4F;
  r -= turns * 3.1385570764541626e-7F;
  r -= turns * 6.0771006282767105e-11F;
  // The polynomials are those of the Cephes library, for |r| <= pi / 4.
  const float s = r * r;
  const float sine =
      r + r * s * (-1.6666654611e-1F + s * (8.3321608736e-3F - s * 1.9515295891e-4F));
  const float cosine =
      1 + s * (-0.5F + s * (4.1666645683e-2F + s * (-1.3887316255e-3F + s * 2.4433157118e-5F)));
  quarters += shifted;
  return same_bits<float>(same_bits<u32>(pick((quarters & 1) != 0, cosine, sine)) ^
                          ((quarters & 2) << 30));
}

/// A product that is rounded before anything is added to it: never half of a fused multiply-add.
BERTH_HOST_DEVICE inline float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

BERTH_HOST_DEVICE inline bool is_finite(float x) { return fabsf(x) < infinity; }

}  // namespace berth::detail
