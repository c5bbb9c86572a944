// Reading one shard of a matrix that is stored quantized.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/io/detail/catalog.hpp>

#include <numeric>

namespace berth::detail {

/// Shards must start at multiples of this, so that no quantization block is split.
inline i64 shard_alignment(std::string_view name, const quant_layout& layout, int axis) {
  if (layout.extents.rank() == 3)
    return axis == 0 ? 1 : shard_alignment(name, layout.matrix(), axis - 1);
  const i64 columns = layout.extents[1];
  if (layout.tiled()) {
    const i64 tile = axis == 0 ? layout.tile_rows : layout.tile_columns;
    return tile >= layout.extents[axis] ? 1 : tile;
  }
  if (layout.affine()) {
    // A shard keeps all scales of its rows if they have one group, or are in act-order.
    const i64 group = layout.indexed_groups > 0 || layout.block >= columns ? 1 : layout.block;
    return axis == 0 ? 1 : std::lcm(group, 8 / layout.bits());
  }
  if (axis == 0) return layout.block / std::gcd(layout.block, columns);
  require(columns % layout.block == 0, name, ": its rows of ", columns, " are not whole blocks of ",
          layout.block, ", so it can be cut only along axis 0");
  return layout.block;
}

/// The multiple for shards whose sizes are not given. Outputs are cut as inputs would be, so that
/// they match the next layer's.
inline i64 default_shard_step(std::string_view name, const quant_layout& layout, int axis) {
  const i64 needed = shard_alignment(name, layout, axis);
  if (layout.tiled() || axis < layout.extents.rank() - 2) return needed;
  const i64 step = layout.affine() && layout.block == unbounded ? 8 / layout.bits() : layout.block;
  return layout.extents[axis] % step == 0 && step % needed == 0 ? step : needed;
}

/// All scales as floats. Shards undo double quantization, since its groups cross their boundaries.
BERTH_LAZY inline std::vector<float> plain_scales(const catalog_entry& entry) {
  const quant_layout& layout = *entry.layout;
  if (!layout.nested()) return on_the_host<float>(entry.scales);
  const auto levels = on_the_host<float>(entry.scale_levels),
             outer = on_the_host<float>(entry.outer_scales);
  std::vector<float> scales;
  for (const u8 code : on_the_host<u8>(entry.scales)) {
    scales.push_back(nested_scale(
        levels[code], outer[scales.size() / static_cast<std::size_t>(layout.outer_block)],
        layout.offset));
  }
  return scales;
}

/// Reads the shard `own`, whose values equal those of the whole matrix exactly. It starts at a
/// multiple of `shard_alignment`.
BERTH_LAZY inline shared_quantized read_quantized_part(device& place, const catalog_entry& entry,
                                                       const region& own,
                                                       const std::vector<float>& scales,
                                                       const read_listener& listener) {
  const quant_layout& whole = *entry.layout;
  auto q = std::make_shared<quantized_data>(whole);
  q->extents[own.axis] = own.count;
  q->outer_block = 0;
  q->offset = 0;
  const i64 rows = whole.extents[0], columns = whole.extents[1];
  region codes = own;
  std::vector<float> kept;
  const auto keep = [&](i64 first, i64 count) {
    if (count > 0) kept.insert(kept.end(), scales.begin() + first, scales.begin() + first + count);
  };
  if (whole.tiled()) {
    const i64 top = own.axis == 0 ? own.first / whole.tile_rows : 0;
    const i64 left = own.axis == 1 ? own.first / whole.tile_columns : 0;
    for (i64 row = 0; row < q->tiles()[0]; ++row)
      keep((top + row) * whole.tiles()[1] + left, q->tiles()[1]);
  } else if (own.axis == 0) {
    codes = {{whole.code_bytes()}, 0, own.first * columns / 2, q->code_bytes()};
    keep(own.first * columns / whole.block, q->scale_count());
  } else {
    codes = {{rows, columns / 2}, 1, own.first / 2, own.count / 2};
    for (i64 row = 0; row < rows; ++row)
      keep((row * columns + own.first) / whole.block, own.count / whole.block);
  }
  q->codes = reshaped(read_array(place, dtype::u8, entry.main.as_bytes().cut(codes), listener),
                      {q->code_bytes()});
  q->scales = upload(place, dtype::f32, {kept.size()}, kept.data());
  if (entry.levels) q->levels = read_array(place, dtype::f32, entry.levels);
  return q;
}

}  // namespace berth::detail
