// A quantized matrix with its device erased.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/backend/kernels/quantize.hpp>

#include <numeric>

namespace berth {

enum class quant_format : std::uint8_t { nf4, fp4, int8, fp8 };

constexpr const char* to_string(quant_format format) {
  constexpr const char* names[] = {"nf4", "fp4", "int8", "fp8"};
  return names[static_cast<int>(format)];
}

/// The format called `name`: "nf4", "fp4", "int8" or "fp8". Throws for any other.
inline quant_format parse_quant_format(std::string_view name) {
  using enum quant_format;
  for (const quant_format format : {nf4, fp4, int8, fp8}) {
    if (name == to_string(format)) return format;
  }
  detail::fail("quantize: '", name, "' is not a format; choose nf4, fp4, int8 or fp8");
}

namespace detail {

/// How a matrix is coded: all that is known before its data is read.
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

/// Never changed once it is made, so copies share it. Parts that a format lacks are absent.
struct quantized_data : quant_layout {
  array codes;         ///< u8
  array scales;        ///< f32, or u8 under double quantization
  array levels;        ///< f32 [16]
  array scale_levels;  ///< f32 [256]
  array outer_scales;  ///< f32

  quantized_data() = default;
  explicit quantized_data(const quant_layout& layout) : quant_layout(layout) {}

  device& place() const { return codes.place(); }
};
using shared_quantized = std::shared_ptr<const quantized_data>;

/// A new [out, in] array of the values.
[[gnu::noinline]] inline array dequantized(const quantized_data& q, dtype type) {
  array out = allocate(q.place(), type, q.extents);
  const auto floats = [](const array& part) { return part.read().as<const float>(); };
  const u8* codes = q.codes.read().as<u8>();
  if (q.four_bit()) {
    launch(q.place(), dequantize_4bit_kernel{{},
                                             out.write(),
                                             out.elements(),
                                             q.rounding,
                                             codes,
                                             floats(q.levels),
                                             q.block,
                                             q.scales.read(),
                                             floats(q.scale_levels),
                                             floats(q.outer_scales),
                                             larger<i64>(q.outer_block, 1),
                                             q.offset});
  } else {
    launch(q.place(), dequantize_8bit_kernel{{},
                                             out.write(),
                                             {q.extents[0], q.extents[1]},
                                             q.rounding,
                                             q.format == quant_format::int8,
                                             codes,
                                             floats(q.scales),
                                             q.tile_rows,
                                             q.tile_columns,
                                             q.tiles()[1]});
  }
  return out;
}

/// `q` on `target`: itself if it is there already.
[[gnu::noinline]] inline shared_quantized moved_to(device& target, const shared_quantized& q) {
  if (!q || &q->place() == &target) return q;
  auto out = std::make_shared<quantized_data>(*q);
  for (array* part :
       {&out->codes, &out->scales, &out->levels, &out->scale_levels, &out->outer_scales}) {
    *part = moved_to(target, *part);
  }
  return out;
}

/// The tables of bitsandbytes. NF4's are quantiles of the normal distribution.
inline std::array<float, 16> levels_of(quant_format format) {
  if (format == quant_format::nf4) {
    return {-1,
            -0x1.647362p-1F,
            -0x1.0cd66p-1F,
            -0x1.94654p-2F,
            -0x1.23449ap-2F,
            -0x1.7a6a7ep-3F,
            -0x1.74f0e2p-4F,
            0,
            0x1.45f5fep-4F,
            0x1.4995c6p-3F,
            0x1.f809bap-3F,
            0x1.5a0674p-2F,
            0x1.c3497p-2F,
            0x1.200f56p-1F,
            0x1.722766p-1F,
            1};
  }
  return {0, 1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5F,  1.0F / 6,  0.25F,
          0, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F};
}

inline level_finder finder_of(quant_format format) {
  const auto levels = levels_of(format);
  std::array<u32, 16> ascending{11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3};
  if (format == quant_format::nf4) std::iota(ascending.begin(), ascending.end(), 0U);
  level_finder finder{{}, {}, ascending[0]};
  for (std::size_t k = 0; k < 15; ++k) {
    finder.bounds[k] = (levels[ascending[k]] + levels[ascending[k + 1]]) / 2;
    finder.steps[k] = ascending[k + 1] - ascending[k];
  }
  return finder;
}

/// How berth quantizes: a float scale for each 64 values at 4 bits, and for each row at 8.
inline quant_layout fresh_layout(quant_format format, const shape& extents) {
  require(extents.rank() == 2, "quantize: the shape ", extents, " is not a matrix [out, in]");
  return {.format = format, .extents = extents, .tile_columns = larger<i64>(extents[1], 1)};
}

/// Quantizes the matrix whose rows `rows_at(first, count)` gives, about `piece` values at a time.
[[gnu::noinline]] inline shared_quantized quantized_from(
    device& place, const quant_layout& layout, i64 piece,
    const std::function<array(i64, i64)>& rows_at) {
  auto q = std::make_shared<quantized_data>(layout);
  q->codes = allocate(place, dtype::u8, {layout.code_bytes()});
  q->scales = allocate(place, dtype::f32, {layout.scale_count()});
  if (layout.four_bit()) q->levels = upload(place, dtype::f32, {16}, levels_of(q->format).data());
  using coding = quantize_kernel::coding;
  const coding kind = layout.four_bit()                 ? coding::table
                      : q->format == quant_format::int8 ? coding::int8
                                                        : coding::e4m3;
  const i64 columns = layout.extents[1];
  const i64 group = layout.four_bit() ? layout.block : columns;
  const i64 step = round_up(divide_up(piece, larger<i64>(columns, 1)), layout.block);
  for (i64 row = 0; row < layout.extents[0] && columns > 0; row += step) {
    const array rows = as_dense(rows_at(row, smaller(step, layout.extents[0] - row)));
    const i64 at = row * columns;
    launch(place, quantize_kernel{{},
                                  rows.read(),
                                  rows.elements(),
                                  group,
                                  kind,
                                  finder_of(q->format),
                                  q->codes.write().as<u8>() + (layout.four_bit() ? at / 2 : at),
                                  q->scales.write().as<float>() + at / group});
  }
  return q;
}

}  // namespace detail
}  // namespace berth
