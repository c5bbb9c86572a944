// The formulas of the transformer's layers and of its optimizer.
#pragma once

#include <berth/detail/math/random.hpp>

namespace berth::detail {

BERTH_HOST_DEVICE inline float inverse_rms(float sum_of_squares, i64 count, float epsilon) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(count) + epsilon);
}

/// RoPE: one coordinate of a rotated pair. The other takes `-sine`.
BERTH_HOST_DEVICE inline float rotated(float own, float partner, float cosine, float sine) {
  return own * cosine - partner * sine;
}

/// Inverted dropout: 0 with the given probability, otherwise 1 / (1 - probability).
BERTH_HOST_DEVICE inline float dropout_factor(u64 seed, i64 column, float probability) {
  return pick(uniform_from(random_bits(seed, static_cast<u64>(column))) < probability, 0.0F,
              1 / (1 - probability));
}

/// AdamW as PyTorch has it. The host derives these in double, where 1 - beta loses no digits.
struct adamw_formula {
  float rate, kept;                          ///< kept = 1 - rate * weight decay
  float rest1, rest2, log_beta1, log_beta2;  ///< rest = 1 - beta
  float epsilon;

  BERTH_HOST_DEVICE float first_moment(float moment, float gradient) const {
    return moment + rest1 * (gradient - moment);
  }
  BERTH_HOST_DEVICE float second_moment(float moment, float gradient) const {
    return moment + rest2 * (gradient * gradient - moment);
  }

  /// Returns the bias-corrected update (weight, new moments) -> new weight, for step 1, 2, ...
  BERTH_HOST_DEVICE auto update(float step) const {
    const float size = rate / -expm1f(step * log_beta1);
    const float correction = 1 / sqrtf(-expm1f(step * log_beta2));
    return [=, *this](float weight, float first, float second) {
      return weight * kept - size * first / (square_root(second) * correction + epsilon);
    };
  }
};

}  // namespace berth::detail
