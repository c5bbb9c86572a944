// AdamW with blockwise 8-bit moments, as in bitsandbytes. A team holds one block in its packs.
#pragma once

#include <berth/detail/backend/kernels/optimizer.hpp>
#include <berth/detail/math/dynamic_codes.hpp>

namespace berth::detail {

/// A moment's block of codes: a value is its level times the block's largest magnitude.
struct moment_block {
  static constexpr int size = 256;
  static constexpr i64 least_parameter = 4096;  ///< smaller ones keep float moments

  std::uint8_t* codes;
  float* scale;
  const float* levels;
  i64 count;  ///< from the block's start to the parameter's end

  /// This thread's pack. Lanes past the end are 0.
  template <class Team>
  BERTH_HOST_DEVICE auto load(const Team& team) const {
    const float factor = *scale;
    return generate<Team::width>([&](int lane) {
      const i64 at = team.first() + lane;
      return at < count ? levels[codes[at]] * factor : 0.0F;
    });
  }

  /// A positive second moment never rounds to 0, which would leave a step to be divided by epsilon.
  template <class Team>
  BERTH_HOST_DEVICE void store(const Team& team, const pack<float, Team::width>& values) const {
    const auto sizes = each([](float x) { return fabsf(x); }, values);
    const float largest = team.reduce(fold(sizes, larger_value{}), larger_value{});
    if (team.leader()) *scale = largest;
    for (int lane = 0; lane < Team::width && team.first() + lane < count; ++lane) {
      const float value = values[lane];
      const int code = nearest_level(levels, largest > 0 ? value / largest : 0);
      codes[team.first() + lane] = static_cast<std::uint8_t>(larger(code, value > 0 ? 1 : 0));
    }
  }
};

/// The step uses the new moments before they are quantized. It leaves out the parameters with float
/// moments.
struct adamw_8bit_kernel {
  BERTH_SHARED static constexpr const char* name = "adamw 8-bit";
  static constexpr bool by_row = true;
  static constexpr int host_width = moment_block::size;
  static constexpr i64 blocks_per_piece = parameter_pieces::piece / moment_block::size;
  adamw_kernel step;
  const float* levels;  ///< the first moment's 256, and then the second's

  BERTH_HOST_DEVICE grid extent() const {
    return {step.table.pieces * blocks_per_piece, moment_block::size, 8};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    if (step.condition != nullptr && !*step.condition) return;
    const parameter_entry entry = step.table.entry_of(row / blocks_per_piece);
    const i64 block = row - entry.first_piece * blocks_per_piece,
              start = block * moment_block::size;
    if (entry.moment_scales == nullptr || start >= entry.count) return;
    float* scale = entry.moment_scales + block;
    const moment_block first_codes{entry.first_moment.as<std::uint8_t>() + start, scale, levels,
                                   entry.count - start};
    const moment_block second_codes{entry.second_moment.as<std::uint8_t>() + start,
                                    scale + divide_up(entry.count, moment_block::size),
                                    levels + 256, entry.count - start};

    const adamw_formula rule = step.formula;
    const i64 at = smaller(start + team.first(), entry.count), count = entry.count - at;
    const auto g = team.load(entry.gradient + at, count);
    const auto first = each([rule](float m, float x) { return rule.first_moment(m, x); },
                            first_codes.load(team), g);
    const auto second = each([rule](float v, float x) { return rule.second_moment(v, x); },
                             second_codes.load(team), g);
    const auto weights =
        each(rule.update(static_cast<float>(*step.steps)),
             team.load((entry.master ? entry.master : entry.weight) + at, count), first, second);
    team.store(entry.weight + at, count, weights);
    if (entry.master) team.store(entry.master + at, count, weights);
    first_codes.store(team, first);
    second_codes.store(team, second);
  }
};

/// Converts a whole moment to the floats of a checkpoint, or back. The lowest signed level, -0.993,
/// is written as -1. So every block shows its scale, and converting back gives the very same codes.
struct convert_moment_kernel {
  BERTH_SHARED static constexpr const char* name = "convert moment";
  static constexpr bool by_row = true;
  static constexpr int host_width = moment_block::size;
  moment_block whole;
  view floats;
  bool to_floats;

  BERTH_HOST_DEVICE grid extent() const {
    return {divide_up(whole.count, moment_block::size), moment_block::size, 8};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 start = row * moment_block::size;
    const moment_block own{whole.codes + start, whole.scale + row, whole.levels,
                           whole.count - start};
    const i64 at = smaller(start + team.first(), whole.count), count = whole.count - at;
    if (!to_floats) return own.store(team, team.load(floats + at, count));
    auto values = own.load(team);
    for (int lane = 0; lane < Team::width && lane < count; ++lane) {
      if (whole.levels[0] < 0 && whole.codes[at + lane] == 0) values[lane] = -*own.scale;
    }
    team.store(floats + at, count, values);
  }
};

}  // namespace berth::detail
