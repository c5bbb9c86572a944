// Dynamic loss scaling, which keeps f16 gradients inside f16's range.
#pragma once

#include <berth/ops/arithmetic.hpp>
#include <berth/ops/compare.hpp>
#include <berth/ops/functions.hpp>
#include <berth/tensor/create.hpp>

namespace berth {

/// Pass `scale` to the loss as `loss_scale` and to `clip_grad_norm`, then `isfinite(norm)` to both
/// the optimizer's `step` and `update`. An overflow on any device or rank reaches the norm, so all
/// skip that step. Nothing waits.
template <class D>
struct loss_scaler {
  tensor<float, D> scale = full<float, D>({}, 65536);
  tensor<std::int64_t, D> good_steps =
      zeros<std::int64_t, D>({});  ///< since the scale last changed
  std::int64_t growth_interval = 2000;

  /// Halves the scale after an overflow, and doubles it after `growth_interval` steps without one.
  void update(const tensor<bool, D>& finite) {
    const auto streak = where(finite, good_steps + 1, 0);
    const auto grows = streak >= growth_interval;
    scale = clamp(scale * where(finite, where(grows, 2.0F, 1.0F), 0.5F), 0x1p-14F, 0x1p32F);
    good_steps = where(grows, 0, streak);
  }
};

}  // namespace berth
