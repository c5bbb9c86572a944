// How much of an adapter's update survives when the merged weights are rounded.
#pragma once

#include <berth/detail/backend/copy.hpp>

#include <vector>

namespace berth::detail {

/// The projection of the rounded update on the exact one, from evenly spaced elements.
class kept_update {
 public:
  explicit kept_update(dtype stored) : stored_(stored) {}

  struct sample {
    std::vector<float> values;
    i64 stride = 1;
  };

  /// Of a dense f32 array's first `count` elements. Waits.
  static sample sample_of(const array& x, i64 count) {
    const i64 stride = (count >> 14) | 1, taken = count / stride;
    const array grid =
        reshaped(sliced(reshaped(x, {x.elements()}), 0, 0, taken * stride), {taken, stride});
    sample out{std::vector<float>(static_cast<std::size_t>(taken)), stride};
    download(out.values.data(), sliced(grid, 1, 0, 1));
    return out;
  }

  void add(const sample& before, const sample& after) {
    const auto weight = static_cast<double>(before.stride);
    for (std::size_t i = 0; i < before.values.size(); ++i) {
      const double exact = static_cast<double>(after.values[i]) - before.values[i];
      kept_ += weight * exact * (rounded(after.values[i]) - rounded(before.values[i]));
      whole_ += weight * exact * exact;
    }
  }

  /// 1 if there is no update.
  double share() const { return whole_ > 0 ? kept_ / whole_ : 1; }

 private:
  double rounded(float value) const {
    if (stored_ == dtype::f32) return value;
    return stored_ == dtype::bf16 ? static_cast<float>(bf16(value))
                                  : static_cast<float>(f16(value));
  }

  dtype stored_;
  double kept_ = 0, whole_ = 0;
};

}  // namespace berth::detail
