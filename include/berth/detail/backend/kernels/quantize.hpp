// Quantization kernels.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/dynamic_codes.hpp>
#include <berth/detail/math/quantize.hpp>

namespace berth::detail {

/// Gives each `group` of adjacent values a scale from its largest magnitude, and each value the
/// nearest code. A group with an infinity or a NaN gets an infinite scale.
struct quantize_kernel {
  BERTH_SHARED static constexpr const char* name = "quantize";
  static constexpr bool by_row = true;
  enum class coding : u8 { table, int8, e4m3 };

  view in;
  i64 count, group;
  coding kind;
  level_finder nearest;
  u8* codes;
  float* scales;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(count, group), group, 4}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 start = row * group;
    const i64 length = smaller(group, count - start);
    float largest = 0;
    for (i64 at = team.first(); at < length; at += team.step()) {
      const auto sizes = each([](float v) { return pick(is_finite(v), fabsf(v), float{infinity}); },
                              team.template load<float>(in + (start + at), length - at));
      largest = larger(largest, fold(sizes, larger_value{}));
    }
    largest = team.reduce(largest, larger_value{});
    if (team.leader()) scales[row] = kind == coding::e4m3 ? largest / largest_e4m3 : largest;

    const float top = kind == coding::table ? 1 : kind == coding::int8 ? 127 : float{largest_e4m3};
    const float factor = top / larger(largest, 0x1p-118F);  // stays finite for a group of zeros
    for (i64 at = team.first(); at < length; at += team.step()) {
      const auto values = scaled(team.template load<float>(in + (start + at), length - at), factor);
      if (kind == coding::table) {
        const auto found = nearest(values);
        write(
            codes + (start + at) / 2, divide_up(length - at, 2),
            generate<Team::width / 2>([&](int i) { return found[2 * i] << 4 | found[2 * i + 1]; }));
      } else {
        write(codes + start + at, length - at,
              kind == coding::int8 ? each([](float v) { return to_int8(v); }, values)
                                   : each([](float v) { return to_e4m3(v); }, values));
      }
    }
  }

  template <int Width>
  BERTH_HOST_DEVICE static void write(u8* to, i64 room, const pack<u32, Width>& bytes) {
    BERTH_UNROLL
    for (int lane = 0; lane < Width; ++lane) {
      if (lane < room) to[lane] = static_cast<u8>(bytes[lane]);
    }
  }
};

/// Double quantization: each `group` of scales gets an outer scale, and each scale the code of the
/// level nearest to (scale - offset) / outer scale.
struct quantize_scales_kernel {
  BERTH_SHARED static constexpr const char* name = "quantize scales";
  static constexpr bool by_row = true;
  const float* scales;
  i64 count, group;
  float offset;
  const float* levels;  ///< 256, ascending
  u8* codes;
  float* outer_scales;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(count, group), group, 16}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 first = row * group + team.first() / Team::width;
    const i64 step = team.step() / Team::width;
    const i64 end = smaller((row + 1) * group, count);
    float largest = 0;
    for (i64 at = first; at < end; at += step)
      largest = larger(largest, fabsf(scales[at] - offset));
    largest = team.reduce(largest, larger_value{});
    if (team.leader()) outer_scales[row] = largest;
    for (i64 at = first; at < end; at += step) {
      const float value = (scales[at] - offset) / larger(largest, 0x1p-118F);
      codes[at] = static_cast<u8>(nearest_level(levels, value));
    }
  }
};

}  // namespace berth::detail
