// Quantized matrices as kernels see them.
#pragma once

#include <berth/base/detail/view.hpp>
#include <berth/detail/math/quantize.hpp>

namespace berth::detail {

/// The size of a block or group that covers every value there is.
inline constexpr i64 unbounded = i64{1} << 62;

/// Value i is levels[nibble i] * the scale of its block. A block may span rows.
///
/// NVFP4 and MXFP4 store a scale as a byte, which `scale_levels` alone decodes. Their `outer_block`
/// is `unbounded`, with an outer scale of 1 and an offset of -0, which change no bit.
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

/// A value is (its unsigned code - the zero point of its group) * the scale of that group.
struct affine_codes {
  dtype rounding;  ///< the type of the scales
  int bits;        ///< 4 or 8
  const u8* codes;
  i64 row_bytes;
  view scales;          ///< [rows, groups]
  const u8* zeros;      ///< [rows, groups], or null if all are `middle()`
  i64 group, groups;    ///< the columns of a group, and the groups of a row
  const u16* group_of;  ///< act-order: each column's group; null if groups are runs of columns

  BERTH_HOST_DEVICE u32 middle() const { return 1U << (bits - 1); }
  BERTH_HOST_DEVICE u32 zero_at(i64 index) const {
    return zeros == nullptr ? middle() : zeros[index];
  }
};

// Each `values_at` gives `count` values of a row from `column` on, before they are rounded to
// `rounding`. The matrix has `columns` columns.

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> values_at(const nibble_codes& from, i64 columns, i64 row,
                                               i64 column, i64 count) {
  const i64 at = row * columns + column;
  i64 index = at / from.block;
  i64 left = (index + 1) * from.block - at;  // of this block
  float scale = from.scale_of(index);
  return generate<Width>([&](int lane) {
    if (lane >= count) return 0.0F;
    if (left-- == 0) {
      left = from.block - 1;
      scale = from.scale_of(++index);
    }
    return from.levels[nibble(from.codes, at + lane)] * scale;
  });
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> values_at(const byte_codes& from, i64 columns, i64 row,
                                               i64 column, i64 count) {
  const i64 tile = from.tiles_across == 1 ? 0 : column / from.tile_columns;
  const float* scale = from.scales_of(row) + tile;
  i64 left = (tile + 1) * from.tile_columns - column;  // of this tile
  auto factors = generate<Width>([first = *scale](int) { return first; });
  if (left < smaller<i64>(count, Width)) {
    factors = generate<Width>([&](int lane) {
      if (lane < count && left-- == 0) {
        left = from.tile_columns - 1;
        ++scale;
      }
      return *scale;
    });
  }
  return from.values(byte_codes::fetch<Width>(from.codes + (row * columns + column), count),
                     factors);
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> values_at(const affine_codes& from, i64 /*columns*/, i64 row,
                                               i64 column, i64 count) {
  const u8* codes = from.codes + row * from.row_bytes;
  i64 group = column / from.group;
  i64 left = (group + 1) * from.group - column;  // of this group
  return generate<Width>([&](int lane) {
    if (lane >= count) return 0.0F;
    if (left-- == 0) {
      left = from.group - 1;
      ++group;
    }
    const i64 at = column + lane;
    const i64 index = row * from.groups + (from.group_of == nullptr ? group : from.group_of[at]);
    const u32 code = from.bits == 4 ? nibble(codes, at) : codes[at];
    return static_cast<float>(static_cast<int>(code - from.zero_at(index))) *
           from.scales.number(index);
  });
}

/// Which GPU loop reads a weight. `nvfp4` is `nibbles` in blocks of 16, and `indexed4` is `affine4`
/// in act-order.
enum class weight_coding : u8 { plain, nibbles, int8, e4m3, nvfp4, affine4, affine8, indexed4 };

/// A quantized matrix, or a stack of them. `coding` says which of the three descriptors is set.
struct coded_matrix {
  weight_coding coding = weight_coding::plain;
  nibble_codes nibbles{};
  byte_codes bytes{};
  affine_codes affine{};
  /// A stack's descriptors, in device memory. The one above then repeats the first, for the host.
  const void* stack = nullptr;
  bool uniform = true;  ///< all matrices have the block sizes and the coding of the first

  BERTH_HOST_DEVICE bool has_nibbles() const {
    return coding == weight_coding::nibbles || coding == weight_coding::nvfp4;
  }
  BERTH_HOST_DEVICE bool has_bytes() const {
    return coding == weight_coding::int8 || coding == weight_coding::e4m3;
  }

  /// The descriptor of `expert`. A negative one stands for the copy that the host may read.
  template <class Codes>
  BERTH_HOST_DEVICE const Codes& of(i64 expert) const {
    if (stack != nullptr && expert >= 0) return static_cast<const Codes*>(stack)[expert];
    if constexpr (std::is_same_v<Codes, nibble_codes>)
      return nibbles;
    else if constexpr (std::is_same_v<Codes, byte_codes>)
      return bytes;
    else
      return affine;
  }

  /// Calls `f` with that descriptor.
  BERTH_ANY_CALLABLE
  template <class F>
  BERTH_HOST_DEVICE auto visit(F f, i64 expert = -1) const {
    if (has_nibbles()) return f(of<nibble_codes>(expert));
    return has_bytes() ? f(of<byte_codes>(expert)) : f(of<affine_codes>(expert));
  }

  /// `values_at`, rounded.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> values(i64 expert, i64 columns, i64 row, i64 column,
                                              i64 count) const {
    return visit(
        [&](const auto& from) {
          return rounded_to(from.rounding, values_at<Width>(from, columns, row, column, count));
        },
        expert);
  }
};

/// Adjacent values in one row of a matrix.
struct coded_span {
  i64 expert, columns;  ///< the matrix of a stack, and its width
  i64 row, column, count;
};

/// What the CPU's loop for few rows calls. Both run on the calling thread, in host memory.
struct host_decoders {
  void (*decode)(view to, const coded_matrix& from, const coded_span& span);
  /// Multiplies one row `x` by `count` whole rows, of which `first` is the first, straight from
  /// registers. `sums` has room for a multiple of four. Returns false if it has no loop for them.
  bool (*multiply)(float* sums, view x, const coded_matrix& from, const coded_span& first,
                   i64 count);
};

constexpr bool is_power_of_two(i64 size) { return size > 0 && (size & (size - 1)) == 0; }

/// Whether each aligned `run` of values has one scale, whose index is a shift. `run` is a power of
/// two.
inline bool scales_cover(const nibble_codes& from, i64 run) {
  return from.block >= run && is_power_of_two(from.block) && is_power_of_two(from.outer_block);
}

inline bool scales_cover(const byte_codes& from, i64 run) {
  return from.tiles_across == 1 || (from.tile_columns >= run && is_power_of_two(from.tile_columns));
}

inline bool scales_cover(const affine_codes& from, i64 run) {
  return from.groups == 1 || (from.group >= run && is_power_of_two(from.group));
}

}  // namespace berth::detail
