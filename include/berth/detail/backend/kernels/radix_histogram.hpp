// One digit of a radix select: the weight in each bin, and the bin at which a running sum from the
// top reaches a goal. Weights are integers, so the order in which threads add them changes no bit.
#pragma once

#include <berth/detail/backend/kernels/routing.hpp>

namespace berth::detail {

/// A fetch-and-add that is not atomic, for a team of one thread.
struct plain_add {
  BERTH_HOST_DEVICE u32 operator()(u32& sum, u32 term) const { return (sum += term) - term; }
};

/// A histogram shared by a team. `Add` must be atomic if the team has several threads. All threads
/// call `clear` and `add` (or `set` for each bin), then `close`, then `total` and `select`.
template <class Add>
class radix_histogram {
 public:
  static constexpr int digit_bits = 11;
  static constexpr u32 bins = 1U << digit_bits;

  template <class Team>
  BERTH_HOST_DEVICE void clear(const Team& team) {
    team.reduce(0, add_values{});  // a barrier
    each_number(team, 0, bins, [this](i64 bin) { low_[bin] = high_[bin] = 0; });
    team.reduce(0, add_values{});
  }

  /// In two words with a carry, since shared memory has no native 64-bit atomic addition.
  BERTH_ANY_CALLABLE
  BERTH_HOST_DEVICE void add(u32 bin, u64 weight) {
    const auto low = static_cast<u32>(weight);
    const u32 high = static_cast<u32>(weight >> 32) + (Add{}(low_[bin], low) + low < low ? 1 : 0);
    if (high != 0) Add{}(high_[bin], high);
  }

  BERTH_HOST_DEVICE u64 weight_in(u32 bin) const { return u64{high_[bin]} << 32 | low_[bin]; }

  BERTH_HOST_DEVICE void set(u32 bin, u64 weight) {
    low_[bin] = static_cast<u32>(weight);
    high_[bin] = static_cast<u32>(weight >> 32);
  }

  template <class Team>
  BERTH_HOST_DEVICE void close(const Team& team) {
    team.reduce(0, add_values{});
    each_number(team, 0, groups, [this](i64 group) {
      u64 sum = 0;
      for (u32 i = 0; i < group_bins; ++i)
        sum += weight_in(static_cast<u32>(group) * group_bins + i);
      of_group_[group] = sum;
    });
    team.reduce(0, add_values{});
  }

  BERTH_HOST_DEVICE u64 total() const {
    u64 sum = 0;
    for (const u64 each : of_group_) sum += each;
    return sum;
  }

  /// The bin at which the cumulative weight from the top reaches `goal`, which is in [1, total].
  /// Subtracts the weight of the higher bins from `goal`.
  BERTH_HOST_DEVICE u32 select(u64& goal) const {
    u32 group = groups - 1;
    for (; group > 0 && of_group_[group] < goal; --group) goal -= of_group_[group];
    u32 bin = (group + 1) * group_bins - 1;
    for (; bin > 0 && weight_in(bin) < goal; --bin) goal -= weight_in(bin);
    return bin;
  }

 private:
  static constexpr u32 group_bins = 32, groups = bins / group_bins;

  u32 low_[bins], high_[bins];
  u64 of_group_[groups];
};

}  // namespace berth::detail
