// A quantized matrix with its device erased.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/math/codes.hpp>
#include <berth/quant/data.hpp>

#include <vector>

namespace berth::detail {

/// A quantized matrix's format and block sizes, which are known before its data is read.
struct quant_layout {
  quant_format format = quant_format::nf4;
  shape extents;
  dtype rounding = dtype::f32;  ///< values pass through this type
  i64 block = 64;               ///< 4 bits: values of the flattened matrix that share a scale
  i64 outer_block = 0;          ///< double quantization: scales that share an outer scale
  float offset = 0;             ///< double quantization: added to every scale
  i64 tile_rows = 1;            ///< 8 bits: the tile that shares a scale
  i64 tile_columns = 1;

  bool four_bit() const { return format <= quant_format::fp4; }
  bool nested() const { return outer_block > 0; }
  /// Whether both have the same encoding, so that one kernel loop can decode them.
  bool coded_like(const quant_layout& other) const {
    return format == other.format && rounding == other.rounding && block == other.block &&
           outer_block == other.outer_block && tile_rows == other.tile_rows &&
           tile_columns == other.tile_columns;
  }
  i64 code_bytes() const { return divide_up(extents.elements(), four_bit() ? 2 : 1); }
  i64 outer_count() const { return nested() ? divide_up(scale_count(), outer_block) : 0; }
  shape tiles() const {
    return {divide_up(extents[0], tile_rows), divide_up(extents[1], tile_columns)};
  }
  i64 scale_count() const {
    return four_bit() ? divide_up(extents.elements(), block) : tiles().elements();
  }
  std::size_t bytes() const {
    const i64 scales = nested() ? scale_count() + 4 * (outer_count() + 256) : 4 * scale_count();
    return static_cast<std::size_t>(code_bytes() + scales + (four_bit() ? 4 * 16 : 0));
  }
};

/// The arrays of a quantized matrix. Immutable, so copies share it. Unused parts are absent.
struct quantized_data : quant_layout {
  array codes;         ///< u8
  array scales;        ///< f32, or u8 under double quantization
  array levels;        ///< f32 [16]
  array scale_levels;  ///< f32 [256]
  array outer_scales;  ///< f32
  /// For a stack of experts: its matrices. `codes` then holds a kernel descriptor for each.
  std::vector<std::shared_ptr<const quantized_data>> matrices;
  bool uniform = true;  ///< all those matrices are `coded_like` the first

  quantized_data() = default;
  explicit quantized_data(const quant_layout& layout) : quant_layout(layout) {}

  device& place() const { return codes.place(); }

  std::size_t stored_bytes() const {
    std::size_t sum = matrices.empty() ? bytes() : codes.bytes();
    for (const auto& each : matrices) sum += each->bytes();
    return sum;
  }

  // Kernel descriptors, for 4-bit and for 8-bit formats. Call them just before the launch.
  nibble_codes read_nibbles() const;
  byte_codes read_bytes() const;
};
using shared_quantized = std::shared_ptr<const quantized_data>;

/// Stacks one or more matrices of the same shape and bit width into [matrices, out, in].
shared_quantized stack_of(std::vector<shared_quantized> matrices);

/// Writes the values to `out`, which is [out, in] with dense rows.
void dequantize_into(const array& out, const quantized_data& q);

/// Dequantizes into a new array.
array dequantized(const quantized_data& q, dtype type);

/// `q` on `target`: itself if it is there already.
shared_quantized moved_to(device& target, const shared_quantized& q);

/// The 4-bit codebooks of bitsandbytes. NF4's levels are quantiles of the normal distribution.
std::array<float, 16> levels_of(quant_format format);

/// The layout that berth quantizes to: a scale per 64 values at 4 bits, and per row at 8.
inline quant_layout fresh_layout(quant_format format, const shape& extents) {
  require(extents.rank() == 2, "quantize: the shape ", extents, " is not a matrix [out, in]");
  if (format == quant_format::nf4_double) return {.extents = extents, .outer_block = 256};
  return {.format = format, .extents = extents, .tile_columns = larger<i64>(extents[1], 1)};
}

/// Quantizes the matrix whose rows `rows_at(first, count)` gives, about `piece` values at a time.
shared_quantized quantized_from(device& place, const quant_layout& layout, i64 piece,
                                const std::function<array(i64, i64)>& rows_at);

/// About how many elements of a plain weight are in memory at a time while it is quantized.
inline constexpr i64 quantized_piece = 1 << 20;

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/quant/detail/matrix.inl>
#endif
