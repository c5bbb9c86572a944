// Quantized matrices of any layout, also those that berth only reads. The tests use them too.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/quant/quantized.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

namespace benchmark {

using berth::detail::quant_layout;

inline quant_layout affine_layout(const berth::shape& extents, berth::dtype rounding, int bits,
                                  std::int64_t group, bool has_zeros, bool act_order = false) {
  return {.format = bits == 4 ? berth::quant_format::affine4 : berth::quant_format::affine8,
          .extents = extents,
          .rounding = rounding,
          .block = group,
          .has_zeros = has_zeros,
          .indexed_groups = act_order ? berth::detail::divide_up(extents[1], group) : 0};
}

/// Every code occurs but FP8's NaN, and each scale is different. Only FP8 and int8 exceed about 1.
inline berth::quantized<berth::cpu<0>> random_codes(const quant_layout& layout,
                                                    std::uint64_t seed) {
  using namespace berth;
  using namespace detail;
  const auto integers = [&]<class T>(T /*type*/, i64 count, u64 limit) {
    std::vector<T> all(static_cast<std::size_t>(count));
    ++seed;
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i] = static_cast<T>(random_bits(seed, i) % limit);
      if (layout.format == quant_format::fp8 && all[i] % 128 == 127) all[i] = 1;
    }
    return upload(device_for<cpu<0>>(), dtype::u8, {all.size() * sizeof(T)}, all.data());
  };
  const bool e2m1 = layout.outer_block == unbounded;
  const float size = layout.affine() ? 1.0F / float(1 << layout.bits()) : e2m1 ? 0.05F : 0.25F;
  const auto floats = [&](i64 count, float mean, float deviation) {
    return access::of(random_normal<float, cpu<0>>({count}, ++seed, mean, deviation)).value;
  };
  auto q = std::make_shared<quantized_data>(layout);
  const i64 scales = layout.scale_count();
  q->codes = integers(u8{}, layout.code_bytes(), 256);
  q->scales = layout.nested() ? integers(u8{}, scales, 256)
                              : as_type(floats(scales, size, size / 5), layout.scale_type());
  if (layout.tabled())
    q->levels = upload(q->place(), dtype::f32, {16}, levels_of(layout.format).data());
  if (layout.nested()) {
    q->scale_levels = floats(256, size, size / 5);
    q->outer_scales = e2m1 ? floats(1, 1, 0) : floats(layout.outer_count(), size, size / 5);
  }
  if (layout.has_zeros) q->zeros = integers(u8{}, scales, u64{1} << layout.bits());
  if (layout.indexed_groups > 0)
    q->group_of = integers(u16{}, layout.extents[1], static_cast<u64>(layout.indexed_groups));
  return access::typed<quantized<cpu<0>>>(shared_quantized(q));
}

}  // namespace benchmark
