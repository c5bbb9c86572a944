// The kernel of sin and cos. It is apart from the map kernel, where the code for large angles would
// slow every element-wise operation.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// out = sign * factor * (sin or cos of x), on dense arrays.
struct sine_kernel {
  BERTH_SHARED static constexpr const char* name = "sine";
  static constexpr bool by_row = false;
  view x, out;
  view factor;  ///< optional
  i64 count;
  bool cosine;
  float sign;

  BERTH_HOST_DEVICE grid extent() const { return {1, count, 2}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/, i64 at) const {
    const auto angles = team.load(x + at, count - at);
    const u32 quarters = cosine ? 1 : 0;
    auto values = each([quarters](float angle) { return moderate_sine(angle, quarters); }, angles);
    const auto large = [](float angle) { return fabsf(angle) > largest_moderate_angle ? 1 : 0; };
    if (total(each(large, angles)) > 0) {
      values =
          each([&](float angle, float value) { return large(angle) ? far(angle, cosine) : value; },
               angles, values);
    }
    if (factor) values = each(multiply_values{}, values, team.load(factor + at, count - at));
    team.store(out + at, count - at, scaled(values, sign));
  }

 private:
  [[gnu::noinline]] BERTH_HOST_DEVICE static float far(float angle, bool cosine) {
    return cosine ? cosf(angle) : sinf(angle);
  }
};

}  // namespace berth::detail
