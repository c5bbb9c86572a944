// Choosing the kernel for a product with few rows.
#pragma once

#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/nn/decoding.hpp>

#include <bit>

namespace berth::detail {

struct few_rows_operands {
  array y;
  bool accumulate;
  array x;  ///< float, and aligned

  /// If the weight is `in_runs`, no run crosses from one of its scales to the next.
  template <class Reader>
  void multiply(const Reader& weight, bool in_runs) const {
    if (x.extents[0] == 1) return run<one_row_kernel<Reader>>(weight, in_runs);
    run<four_rows_kernel<Reader>>(weight, in_runs);
  }

  template <class Kernel, class Reader>
  void run(const Reader& weight, bool in_runs) const {
    const i64 inputs = x.extents[1];
    launch(y.place(),
           Kernel{.weight = weight,
                  .x = x.read().as<float>(),
                  .x_stride = x.strides[0],
                  .y = y.write_rows(),
                  .accumulate = accumulate,
                  .rows = x.extents[0],
                  .inputs = inputs,
                  .outputs = y.extents[1],
                  .regular = in_runs && inputs % 4 == 0 ? inputs - inputs % longest_run : 0});
  }

  void multiply_plain(const array& w) const {
    const auto as = [&]<class T>(T) {
      multiply(plain_reader<T>{w.read().as<T>(), w.strides[0]}, true);
    };
    if (w.type == dtype::f32) return as(float{});
    return w.type == dtype::bf16 ? as(bf16{}) : as(f16{});
  }

  void multiply_quantized(const quantized_data& q) const {
    const auto shift = [](i64 size) { return std::countr_zero(static_cast<u64>(size)); };
    const auto is_power = [](i64 size) { return std::has_single_bit(static_cast<u64>(size)); };
    const i64 inputs = q.extents[1];
    if (q.four_bit()) {
      const nibble_codes codes = q.read_nibbles();
      return multiply(nibble_reader{codes, inputs, shift(codes.block), shift(codes.outer_block)},
                      is_power(codes.block) && is_power(codes.outer_block) &&
                          (codes.block | inputs) % longest_run == 0);
    }
    const bool whole_rows = q.tile_columns >= inputs;
    multiply(byte_reader{q.read_bytes(), inputs, whole_rows ? 62 : shift(q.tile_columns)},
             whole_rows || (is_power(q.tile_columns) && q.tile_columns >= longest_run));
  }
};

inline array aligned_floats(const array& x) {
  const bool fits = x.type == dtype::f32 && x.strides[0] % 4 == 0 &&
                    reinterpret_cast<std::uintptr_t>(x.read().data) % 16 == 0;
  return fits ? x : copied(x, dtype::f32);
}

BERTH_OUT_OF_LINE void multiply_few_rows(const array& y, bool accumulate, const array& x,
                                         std::span<const weight_data> weights) {
  if (y.elements() == 0) return;
  const decoding_tuning& limits = x.place().tuning().decoding;
  const i64 rows = x.extents[0];
  array floats;
  i64 first = 0;
  for (const weight_data& w : weights) {
    const array own = sliced(y, 1, first, w.extents()[0]);
    first += own.extents[1];
    if (w.packed ? rows > limits.quantized_rows
                 : rows > limits.plain_rows || w.plain.value.strides[1] != 1) {
      multiply_into(own, x, transposed(w.values(x.type)), 1, accumulate ? 1 : 0);
      continue;
    }
    if (!floats) floats = aligned_floats(x);
    const few_rows_operands operands{own, accumulate, floats};
    if (w.packed)
      operands.multiply_quantized(*w.packed);
    else
      operands.multiply_plain(w.plain.value);
  }
}

}  // namespace berth::detail
