// Quantized matrices as kernels see them.
#pragma once

#include <berth/base/detail/view.hpp>
#include <berth/detail/math/quantize.hpp>

namespace berth::detail {

/// Value i is levels[nibble i] * the scale of its block. A block may span rows.
struct nibble_codes {
  dtype rounding;  ///< values pass through this type
  const u8* codes;
  const float* levels;
  i64 block;
  view scales;                ///< f32, or u8 codes of `scale_levels`
  const float* scale_levels;  ///< null without double quantization
  const float* outer_scales;
  i64 outer_block;
  float offset;

  template <bool Nested>
  BERTH_HOST_DEVICE float scale_of(i64 index, i64 outer_index) const {
    if (!Nested) return scales.as<float>()[index];
    return nested_scale(scale_levels[scales.as<u8>()[index]], outer_scales[outer_index], offset);
  }

  BERTH_HOST_DEVICE float scale_of(i64 index) const {
    return scale_levels == nullptr ? scale_of<false>(index, 0)
                                   : scale_of<true>(index, index / outer_block);
  }
};

/// A value is its int8 or FP8 code * the scale of its tile.
struct byte_codes {
  dtype rounding;
  bool integer;
  const u8* codes;
  const float* scales;
  i64 tile_rows, tile_columns, tiles_across;

  /// The scales of a row's tiles.
  BERTH_HOST_DEVICE const float* scales_of(i64 row) const {
    return scales + (tile_rows == 1 ? row : row / tile_rows) * tiles_across;
  }

  /// Reads `count` codes, and gives 0 for the other lanes.
  template <int Width>
  BERTH_HOST_DEVICE static pack<u8, Width> fetch(const u8* from, i64 count) {
#ifdef __CUDA_ARCH__
    struct alignas(Width) aligned {
      pack<u8, Width> bytes;
    };
    if (count >= Width && reinterpret_cast<std::uintptr_t>(from) % Width == 0) {
      const aligned whole = *reinterpret_cast<const aligned*>(from);
      return whole.bytes;
    }
#else
    if (count >= Width) return generate<Width>([from](int lane) { return from[lane]; });
#endif
    return generate<Width>([=](int lane) { return lane < count ? from[lane] : u8{0}; });
  }

  /// Dequantized values, before they are rounded to `rounding`.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> values(const pack<u8, Width>& bytes,
                                              const pack<float, Width>& factors) const {
    return integer ? each([](u8 code, float f) { return from_int8(code, f); }, bytes, factors)
                   : each([](u8 code, float f) { return from_e4m3(code) * f; }, bytes, factors);
  }
};

/// One value of a matrix with `columns` columns.
BERTH_HOST_DEVICE inline float value_in(const nibble_codes& from, i64 columns, i64 row,
                                        i64 column) {
  const i64 at = row * columns + column;
  const float exact = from.levels[nibble(from.codes, at)] * from.scale_of(at / from.block);
  return rounded_to<1>(from.rounding, {exact})[0];
}

BERTH_HOST_DEVICE inline float value_in(const byte_codes& from, i64 columns, i64 row, i64 column) {
  const float scale = from.scales_of(row)[column / from.tile_columns];
  return rounded_to(from.rounding,
                    from.values<1>({from.codes[row * columns + column]}, {scale}))[0];
}

constexpr bool is_power_of_two(i64 size) { return size > 0 && (size & (size - 1)) == 0; }

/// Whether each aligned `run` of values has one scale, whose index is a shift. `run` is a power of
/// two.
inline bool scales_cover(const nibble_codes& from, i64 run) {
  return from.block >= run && is_power_of_two(from.block) && is_power_of_two(from.outer_block);
}

inline bool scales_cover(const byte_codes& from, i64 run) {
  return from.tiles_across == 1 || (from.tile_columns >= run && is_power_of_two(from.tile_columns));
}

}  // namespace berth::detail
