// Element-wise functions that no hot loop uses. They are apart from `formula`, whose one kernel
// would need more registers with them.
#pragma once

#include <berth/detail/math/pack.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

enum class special : std::uint8_t { floor, round, log1p, erf, softplus, log_sigmoid };

/// To the nearest whole number, and ties to the even one. From 2^23 on, every float is whole.
BERTH_HOST_DEVICE inline float rounded(float x) {
  return pick(fabsf(x) < 0x1p23F, copysignf((fabsf(x) + 0x1p23F) - 0x1p23F, x), x);
}

/// log(1 + e^x), without overflow.
BERTH_HOST_DEVICE inline float soft_maximum(float x) {
  const float small = exponential(-fabsf(x)), sum = 1 + small;
  // The quotient makes up for the rounding of the sum.
  return pick(x < 0, 0.0F, x) + pick(sum == 1, small, logarithm(sum) * (small / (sum - 1)));
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> special_value(special which, const pack<float, Width>& a) {
  switch (which) {
    case special::floor:
      return each([](float x) { return rounded(x) - pick(rounded(x) > x, 1.0F, 0.0F); }, a);
    case special::round: return each([](float x) { return rounded(x); }, a);
    case special::log1p: return each([](float x) { return log1pf(x); }, a);
    case special::erf: return each([](float x) { return erff(x); }, a);
    case special::softplus: return each([](float x) { return soft_maximum(x); }, a);
    default: return each([](float x) { return -soft_maximum(-x); }, a);
  }
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> special_slope(special which, const pack<float, Width>& a) {
  switch (which) {
    case special::log1p: return each([](float x) { return 1 / (1 + x); }, a);
    case special::erf: return each([](float x) { return 1.12837917F * exponential(-x * x); }, a);
    case special::softplus: return each([](float x) { return logistic(x); }, a);
    case special::log_sigmoid: return each([](float x) { return logistic(-x); }, a);
    default: return {};
  }
}

}  // namespace berth::detail
