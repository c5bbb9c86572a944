// bitsandbytes' dynamic 8-bit codes, which hold quantized scales and 8-bit AdamW's moments.
#pragma once

#include <berth/base/detail/config.hpp>

#include <array>
#include <cmath>

namespace berth::detail {

/// The levels, ascending: 0, 1, and the middles of equal steps from 0.1 to 1, times 10^(k - 6), for
/// k from 0 to 6. There are 2^k steps with either sign, or 2^(k + 1) positive ones.
BERTH_LAZY inline std::array<float, 256> dynamic_levels(bool is_signed) {
  std::array<float, 256> levels{};
  levels.back() = 1;
  const std::size_t zero = is_signed ? 127 : 0;
  std::size_t count = 0;
  for (int k = 0; k < 7; ++k) {
    const int steps = (is_signed ? 1 : 2) << k;
    for (int step = 0; step < steps; ++step) {
      const double middle = 0.1 + 0.9 * (step + 0.5) / steps;
      ++count;
      levels[zero + count] = static_cast<float>(middle * std::pow(10.0, k - 6));
      if (is_signed) levels[zero - count] = -levels[zero + count];
    }
  }
  return levels;
}

/// The index of the nearest of 256 ascending levels.
BERTH_HOST_DEVICE inline int nearest_level(const float* levels, float value) {
  int code = 0;
  for (int half = 128; half > 0; half /= 2)
    code += value > (levels[code + half - 1] + levels[code + half]) / 2 ? half : 0;
  return code;
}

}  // namespace berth::detail
