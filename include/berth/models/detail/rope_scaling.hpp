// RoPE's frequencies under each kind of scaling.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

namespace berth::detail {

inline std::vector<double> plain_frequencies(std::int64_t head_size, double theta) {
  std::vector<double> frequencies;
  for (std::int64_t i = 0; i < head_size; i += 2)
    frequencies.push_back(
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_size)));
  return frequencies;
}

/// Waves that turn less than `low` times in the original context are stretched by `factor`, those
/// that turn more than `high` times are kept, and those between are blended.
struct rope_stretch {
  double factor, context, low, high;

  /// Llama 3 blends evenly by the turns.
  void by_turns(std::vector<double>& frequencies) const {
    for (double& frequency : frequencies) {
      const double turns = context * frequency / (2 * std::numbers::pi);
      frequency *= keeping(turns <= low ? 0 : (turns >= high ? 1 : (turns - low) / (high - low)));
    }
  }

  /// YaRN blends evenly by the index. With `whole_ends`, the blend starts and ends at whole ones.
  void by_index(std::vector<double>& frequencies, double theta, bool whole_ends) const {
    const auto half = static_cast<double>(frequencies.size());
    const auto index_of = [&](double turns) {
      return half * std::log(context / (2 * std::numbers::pi * turns)) / std::log(theta);
    };
    const double first = std::max(whole_ends ? std::floor(index_of(high)) : index_of(high), 0.0);
    const double last =
        std::min(whole_ends ? std::ceil(index_of(low)) : index_of(low), 2 * half - 1);
    const double width = last == first ? 1e-3 : last - first;
    for (std::size_t i = 0; i < frequencies.size(); ++i)
      frequencies[i] *= keeping(1 - std::clamp((static_cast<double>(i) - first) / width, 0.0, 1.0));
  }

  /// YaRN's correction for the flatter attention of a longer context.
  double temperature(double strength) const {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor);
  }

  double keeping(double share) const { return share + (1 - share) / factor; }
};

}  // namespace berth::detail
