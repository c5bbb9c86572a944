// A quantized matrix with its device erased.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/kernels/dequantize.hpp>
#include <berth/quant/data.hpp>

#include <array>
#include <vector>

namespace berth::detail {

/// A quantized matrix's format and block sizes, which are known before its data is read.
struct quant_layout {
  quant_format format = quant_format::nf4;
  shape extents;                ///< [out, in], or [matrices, out, in] for a stack
  dtype rounding = dtype::f32;  ///< values pass through this type, which affine scales have too
  i64 block = 64;  ///< values that share a scale: of the flattened matrix, or if affine of a row
  i64 outer_block = 0;  ///< double quantization: scales that share an outer scale
  float offset = 0;     ///< double quantization: added to every scale
  i64 tile_rows = 1;    ///< int8 and FP8: the tile that shares a scale
  i64 tile_columns = 1;
  bool has_zeros = false;  ///< affine: the zero points are stored
  i64 indexed_groups = 0;  ///< affine in act-order: the groups among which a row's columns choose

  bool tiled() const { return format == quant_format::int8 || format == quant_format::fp8; }
  bool affine() const { return format == quant_format::affine4 || format == quant_format::affine8; }
  /// Whether its codes index a table of 16 levels.
  bool tabled() const { return !tiled() && !affine(); }
  bool nested() const { return outer_block > 0; }
  int bits() const { return tiled() || format == quant_format::affine8 ? 8 : 4; }

  weight_coding coding() const {
    switch (format) {
      case quant_format::int8: return weight_coding::int8;
      case quant_format::fp8: return weight_coding::e4m3;
      case quant_format::nvfp4: return weight_coding::nvfp4;
      case quant_format::affine8: return weight_coding::affine8;
      case quant_format::affine4:
        return indexed_groups > 0 ? weight_coding::indexed4 : weight_coding::affine4;
      default: return weight_coding::nibbles;
    }
  }

  /// Whether both have the same encoding, so that one kernel loop can decode them.
  bool coded_like(const quant_layout& other) const {
    return format == other.format && rounding == other.rounding && block == other.block &&
           outer_block == other.outer_block && tile_rows == other.tile_rows &&
           tile_columns == other.tile_columns && indexed_groups == other.indexed_groups;
  }

  quant_layout with_extents(const shape& others) const {
    quant_layout out = *this;
    out.extents = others;
    return out;
  }
  /// The layout of each matrix of a stack.
  quant_layout matrix() const { return with_extents({extents[-2], extents[-1]}); }

  // The sizes of a single matrix.

  i64 row_bytes() const { return divide_up(extents[1], 8 / bits()); }
  i64 code_bytes() const {
    return affine() ? extents[0] * row_bytes() : divide_up(extents.elements(), 8 / bits());
  }
  i64 outer_count() const { return nested() ? divide_up(scale_count(), outer_block) : 0; }
  /// The grid of scales. A table's blocks have one only if no block spans rows.
  shape tiles() const {
    if (tiled()) return {divide_up(extents[0], tile_rows), divide_up(extents[1], tile_columns)};
    return {extents[0], indexed_groups > 0 ? indexed_groups : divide_up(extents[1], block)};
  }
  i64 scale_count() const {
    return tabled() ? divide_up(extents.elements(), block) : tiles().elements();
  }
  dtype scale_type() const { return affine() ? rounding : (nested() ? dtype::u8 : dtype::f32); }

  i64 descriptor_bytes() const {
    if (tiled()) return sizeof(byte_codes);
    return affine() ? sizeof(affine_codes) : sizeof(nibble_codes);
  }

  /// All that it takes on a device. A stack's matrices must be alike.
  std::size_t bytes() const {
    if (extents.rank() == 3) {
      return static_cast<std::size_t>(extents[0]) *
             (matrix().bytes() + static_cast<std::size_t>(descriptor_bytes()));
    }
    const i64 scales = scale_count() * (size_of(scale_type()) + (has_zeros ? 1 : 0));
    const i64 tables = (tabled() ? 16 : 0) + (nested() ? outer_count() + 256 : 0);
    return static_cast<std::size_t>(code_bytes() + scales + 4 * tables +
                                    (indexed_groups > 0 ? 2 * extents[1] : 0));
  }
};

struct quantized_data;

/// The dequantizers. Only code that makes quantized data names them, so a program with plain
/// weights compiles none.
struct quant_kernels {
  /// Queues the kernel. `out` has dense rows, and `window` is within `q`.
  void (*dequantize)(const array& out, const quantized_data& q, const stack_window& window);
  host_decoders host;
};

/// The arrays of a quantized matrix. Immutable, so copies share it. Unused parts are absent.
struct quantized_data : quant_layout {
  array codes;         ///< u8
  array scales;        ///< of `scale_type()`
  array levels;        ///< f32 [16]
  array scale_levels;  ///< f32 [256]
  array outer_scales;  ///< f32
  array zeros;         ///< u8, one for each scale
  array group_of;      ///< u8 [2 * in], which holds 16-bit integers
  /// For a stack of experts: its matrices. `codes` then holds a kernel descriptor for each.
  std::vector<std::shared_ptr<const quantized_data>> matrices;
  bool uniform = true;  ///< all those matrices are `coded_like` the first
  quant_kernels kernels;

  BERTH_LAZY explicit quantized_data(const quant_layout& layout);
  quantized_data(const quant_layout& layout, quant_kernels with)
      : quant_layout(layout), kernels(with) {}

  /// All of a single matrix's arrays.
  static constexpr std::array<array quantized_data::*, 7> arrays() {
    using q = quantized_data;
    return {&q::codes,        &q::scales, &q::levels,  &q::scale_levels,
            &q::outer_scales, &q::zeros,  &q::group_of};
  }

  device& place() const { return codes.place(); }

  std::size_t stored_bytes() const {
    std::size_t sum = matrices.empty() ? bytes() : codes.bytes();
    for (const auto& each : matrices) sum += each->bytes();
    return sum;
  }

  /// What a kernel reads. Call it just before the launch.
  BERTH_LAZY coded_matrix read() const;
};
using shared_quantized = std::shared_ptr<const quantized_data>;

/// Stacks one or more matrices with the same shape and descriptor type into [matrices, out, in].
BERTH_LAZY shared_quantized stack_of(std::vector<shared_quantized> matrices);

/// Rewrites a stack's descriptors, after its matrices' memory has moved.
BERTH_LAZY void update_descriptors(const quantized_data& stack);

/// A matrix or a stack that takes `bytes` on a dry device, and has no values.
BERTH_LAZY shared_quantized quantized_placeholder(device& place, const shape& extents,
                                                  std::size_t bytes, int bits = 8);

/// Writes the values to `out`, which is [out, in] with dense rows.
BERTH_LAZY void dequantize_into(const array& out, const quantized_data& q);

/// Dequantizes into a new array.
BERTH_LAZY array dequantized(const quantized_data& q, dtype type);

/// `q` on `target`: itself if it is there already.
BERTH_LAZY shared_quantized moved_to(device& target, const shared_quantized& q);

/// The 4-bit codebooks. NF4's levels are quantiles of the normal distribution. NVFP4 and MXFP4 have
/// those of E2M1, which bitsandbytes' FP4 does not.
BERTH_LAZY std::array<float, 16> levels_of(quant_format format);

/// The layout that berth quantizes to: a scale per 64 values at 4 bits, and per row at 8.
inline quant_layout fresh_layout(quant_format format, const shape& extents) {
  require(extents.rank() == 2, "quantize: the shape ", extents, " is not a matrix [out, in]");
  require(format <= quant_format::nf4_double, "quantize: berth reads ", format,
          " from checkpoints, but does not write it; choose nf4, nf4-double, fp4, int8 or fp8");
  if (format == quant_format::nf4_double) return {.extents = extents, .outer_block = 256};
  return {.format = format, .extents = extents, .tile_columns = larger<i64>(extents[1], 1)};
}

/// NVFP4 or MXFP4.
inline quant_layout fp4_layout(quant_format format, const shape& extents, dtype rounding) {
  return {format, extents, rounding, format == quant_format::mxfp4 ? 32 : 16, unbounded, -0.0F};
}

/// Quantizes the matrix whose rows `rows_at(first, count)` gives, about `piece` values at a time.
BERTH_LAZY shared_quantized quantized_from(device& place, const quant_layout& layout, i64 piece,
                                           const std::function<array(i64, i64)>& rows_at);

/// About how many elements of a plain weight are in memory at a time while it is quantized.
inline constexpr i64 quantized_piece = 1 << 20;

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/quant/detail/matrix.inl>
#endif
