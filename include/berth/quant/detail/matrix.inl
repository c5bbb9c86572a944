// Quantizing, dequantizing and moving a matrix.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/cpu/dequantize.hpp>
#include <berth/detail/backend/kernels/quantize.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/quant/detail/matrix.hpp>

#include <numeric>

namespace berth::detail {

BERTH_LAZY inline void launch_dequantize(const array& out, const quantized_data& q,
                                         const stack_window& window) {
  dequantize_kernel job{q.read(), q.extents[-2], q.extents[-1], window, out.write_rows()};
  // Flattened, the vector loads stay aligned with the quantization blocks for any row length.
  if (q.tabled() && q.matrices.empty() && out.dense() && out.extents == q.extents) {
    job.rows = 1;
    job.columns = job.out.stride = out.elements();
    job.window.size = {1, job.columns};
  }
  launch(q.place(), job);
}

BERTH_OUT_OF_LINE quantized_data::quantized_data(const quant_layout& layout)
    : quantized_data(layout, {launch_dequantize, {decode_span, multiply_span}}) {}

BERTH_OUT_OF_LINE coded_matrix quantized_data::read() const {
  if (!matrices.empty()) {
    coded_matrix out = matrices[0]->read();
    out.stack = codes.read().data;
    out.uniform = uniform;
    return out;
  }
  coded_matrix out{.coding = coding()};
  if (tabled()) {
    out.nibbles = {.rounding = rounding,
                   .codes = codes.read().as<u8>(),
                   .levels = levels.read().as<float>(),
                   .block = block,
                   .scales = scales.read(),
                   .scale_levels = scale_levels.read().as<float>(),
                   .outer_scales = outer_scales.read().as<float>(),
                   .outer_block = larger<i64>(outer_block, 1),
                   .offset = offset};
  } else if (tiled()) {
    out.bytes = {.rounding = rounding,
                 .integer = format == quant_format::int8,
                 .codes = codes.read().as<u8>(),
                 .scales = scales.read().as<float>(),
                 .tile_rows = tile_rows,
                 .tile_columns = tile_columns,
                 .tiles_across = tiles()[1]};
  } else {
    out.affine = {.rounding = rounding,
                  .bits = bits(),
                  .codes = codes.read().as<u8>(),
                  .row_bytes = row_bytes(),
                  .scales = scales.read(),
                  .zeros = zeros.read().as<u8>(),
                  .group = block,
                  .groups = tiles()[1],
                  .group_of = group_of.read().as<u16>()};
  }
  return out;
}

BERTH_LAZY inline std::string descriptors_of(const std::vector<shared_quantized>& matrices) {
  std::string table;
  for (const shared_quantized& each : matrices) {
    each->read().visit([&](const auto& descriptor) {
      table.append(reinterpret_cast<const char*>(&descriptor), sizeof descriptor);
    });
  }
  return table;
}

BERTH_OUT_OF_LINE void update_descriptors(const quantized_data& stack) {
  const std::string table = descriptors_of(stack.matrices);
  stack.codes.memory->mark_scratch();  // the values that it describes stay the same
  assign(stack.codes, upload(stack.place(), dtype::u8, {table.size()}, table.data()));
}

BERTH_OUT_OF_LINE shared_quantized stack_of(std::vector<shared_quantized> matrices) {
  const quantized_data& first = *matrices[0];
  auto stack = std::make_shared<quantized_data>(
      first.with_extents(appended({matrices.size()}, first.extents)), first.kernels);
  const std::string table = descriptors_of(matrices);
  for (const shared_quantized& each : matrices)
    stack->uniform = stack->uniform && each->coded_like(first);
  stack->codes = upload(first.place(), dtype::u8, {table.size()}, table.data());
  stack->matrices = std::move(matrices);
  return stack;
}

BERTH_OUT_OF_LINE shared_quantized quantized_placeholder(device& place, const shape& extents,
                                                         std::size_t bytes, int bits) {
  auto matrix = std::make_shared<quantized_data>(
      fresh_layout(bits == 4 ? quant_format::nf4 : quant_format::int8, {extents[-2], extents[-1]}));
  matrix->codes = allocate(place, dtype::u8, {bytes});
  if (extents.rank() == 2) return matrix;
  auto stack = std::make_shared<quantized_data>(*matrix);
  stack->extents = extents;
  stack->matrices.assign(static_cast<std::size_t>(extents[0]), matrix);
  return stack;
}

BERTH_OUT_OF_LINE void dequantize_into(const array& out, const quantized_data& q) {
  q.kernels.dequantize(out, q, {.size = {q.extents[0], q.extents[1]}});
}

BERTH_OUT_OF_LINE array dequantized(const quantized_data& q, dtype type) {
  array out = allocate(q.place(), type, q.extents);
  if (q.matrices.empty()) dequantize_into(out, q);
  for (i64 i = 0; const shared_quantized& each : q.matrices)
    dequantize_into(reshaped(sliced(out, 0, i++, 1), each->extents), *each);
  return out;
}

BERTH_OUT_OF_LINE shared_quantized moved_to(device& target, const shared_quantized& q) {
  if (!q || &q->place() == &target) return q;
  auto out = std::make_shared<quantized_data>(*q);
  for (shared_quantized& each : out->matrices) each = moved_to(target, each);
  if (!out->matrices.empty()) return stack_of(std::move(out->matrices));
  for (const auto part : quantized_data::arrays()) (*out).*part = moved_to(target, (*q).*part);
  return out;
}

BERTH_OUT_OF_LINE std::array<float, 16> levels_of(quant_format format) {
  if (format == quant_format::nvfp4 || format == quant_format::mxfp4)
    return {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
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

BERTH_LAZY inline level_finder finder_of(quant_format format) {
  const auto levels = levels_of(format);
  std::array<u32, 16> ascending{11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3};
  if (format == quant_format::nf4) std::iota(ascending.begin(), ascending.end(), 0U);
  level_finder finder{.bounds = {}, .steps = {}, .lowest = ascending[0]};
  for (std::size_t k = 0; k < 15; ++k) {
    finder.bounds[k] = (levels[ascending[k]] + levels[ascending[k + 1]]) / 2;
    finder.steps[k] = ascending[k + 1] - ascending[k];
  }
  return finder;
}

/// Double quantization: subtracts the scales' mean, and codes them in 8 bits. Waits for the mean.
BERTH_LAZY inline void quantize_scales(quantized_data& q) {
  device& place = q.place();
  const i64 count = q.scale_count();
  const array scales = std::exchange(q.scales, allocate(place, dtype::u8, {count}));
  download(&q.offset, reduce(scales, reducer::sum, 0, 1, dtype::f32,
                             static_cast<float>(larger<i64>(count, 1))));
  q.scale_levels = upload(place, dtype::f32, {256}, dynamic_levels(true).data());
  q.outer_scales = allocate(place, dtype::f32, {q.outer_count()});
  launch(place, quantize_scales_kernel{.scales = scales.read().as<float>(),
                                       .count = count,
                                       .group = q.outer_block,
                                       .offset = q.offset,
                                       .levels = q.scale_levels.read().as<float>(),
                                       .codes = q.scales.write().as<u8>(),
                                       .outer_scales = q.outer_scales.write().as<float>()});
}

BERTH_OUT_OF_LINE shared_quantized quantized_from(device& place, const quant_layout& layout,
                                                  i64 piece,
                                                  const std::function<array(i64, i64)>& rows_at) {
  auto q = std::make_shared<quantized_data>(layout);
  q->codes = allocate(place, dtype::u8, {layout.code_bytes()});
  q->scales = allocate(place, dtype::f32, {layout.scale_count()});
  if (layout.tabled()) q->levels = upload(place, dtype::f32, {16}, levels_of(q->format).data());
  using coding = quantize_kernel::coding;
  const coding kind = layout.tabled()                   ? coding::table
                      : q->format == quant_format::int8 ? coding::int8
                                                        : coding::e4m3;
  const i64 columns = layout.extents[1];
  const i64 group = layout.tabled() ? layout.block : columns;
  const i64 step = round_up(divide_up(piece, larger<i64>(columns, 1)), layout.block);
  for (i64 row = 0; row < layout.extents[0] && columns > 0; row += step) {
    const array rows = as_dense(rows_at(row, smaller(step, layout.extents[0] - row)));
    const i64 at = row * columns;
    launch(place,
           quantize_kernel{.in = rows.read(),
                           .count = rows.elements(),
                           .group = group,
                           .kind = kind,
                           .nearest = finder_of(q->format),
                           .codes = q->codes.write().as<u8>() + (layout.tabled() ? at / 2 : at),
                           .scales = q->scales.write().as<float>() + at / group});
  }
  if (layout.nested()) quantize_scales(*q);
  return q;
}

}  // namespace berth::detail
