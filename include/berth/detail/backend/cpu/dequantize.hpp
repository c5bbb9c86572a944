// Dequantizing on a CPU. Whole runs of the usual block sizes take the loops of code_runs.hpp.
#pragma once

#include <berth/detail/backend/cpu/code_runs.hpp>
#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/kernels/dequantize.hpp>

#include <bit>

namespace berth::detail {

#ifndef __CUDA_ARCH__
/// For any sizes.
[[gnu::noinline]] inline void decode_packs(view to, const coded_matrix& from,
                                           const coded_span& span) {
  constexpr int width = 32;
  for (i64 at = 0; at < span.count; at += width) {
    const i64 count = smaller<i64>(span.count - at, width);
    const auto values =
        from.values<width>(span.expert, span.columns, span.row, span.column + at, count);
    write_elements(to + at, values.lanes, count, 1);
  }
}

#ifdef __x86_64__
inline constexpr i64 most_gathered_groups = 1024;

// Whether the vector loops take a matrix.

inline bool has_runs(const nibble_codes& from) {
  return (from.block % code_run == 0 || (from.block == 16 && from.outer_block == unbounded)) &&
         is_power_of_two(from.outer_block);
}

inline bool has_runs(const byte_codes& from) {
  return from.tiles_across == 1 || from.tile_columns % code_run == 0;
}

inline bool has_runs(const affine_codes& from) {
  if (from.group_of != nullptr)
    return from.rounding != dtype::f32 && from.groups <= most_gathered_groups;
  return from.group % code_run == 0 || (from.group == 16 && from.bits == 4);
}

/// Writes a span of whole, aligned runs. The values pass through `rounding`.
template <cpu_isa Isa, class T>
struct run_decoder {
  T* to;
  coded_span span;
  dtype rounding;

  BERTH_SIMD void operator()(const nibble_codes& from) const {
    const i64 first = span.row * span.columns + span.column;
    with_blocks(from,
                table_span<Isa, T>{to, from.codes + first / 2, 0, first, span.count, rounding});
  }

  BERTH_SIMD void operator()(const byte_codes& from) const {
    const u8* codes = from.codes + (span.row * span.columns + span.column);
    const float* scales = from.scales_of(span.row);
    const i64 tile = from.tiles_across == 1 ? unbounded : from.tile_columns;
    if (from.integer) return compute(tile_source<Isa, true>{codes, scales}, tile);
    compute(tile_source<Isa, false>{codes, scales}, tile);
  }

  BERTH_SIMD void operator()(const affine_codes& from) const {
    const u8* codes = from.codes + span.row * from.row_bytes + span.column * from.bits / 8;
    const affine_groups groups(from, span.row);
    if (from.group_of != nullptr) return in_act_order(from, codes, groups);
    if (from.bits == 8) return compute(affine8_source<Isa>{codes, groups}, from.group);
    with_blocks(from, table_span<Isa, T>{to, codes, span.row * from.groups, span.column, span.count,
                                         rounding});
  }

  BERTH_SIMD void in_act_order(const affine_codes& from, const u8* codes,
                               const affine_groups& groups) const {
    alignas(64) u32 table[most_gathered_groups];
    const i64 count = from.groups;
    std::fill_n(table + (count - 1) / 32 * 32, 32, 0);
    i64 i = 0;
    for (constexpr int lanes = simd<Isa>::lanes; i + lanes <= count; i += lanes) {
      typename simd<Isa>::words scales, zeros;
      load_scales<Isa>(scales, groups.scales + i);
      if (from.zeros == nullptr)
        broadcast(zeros, from.middle());
      else
        load_bytes(zeros, groups.zeros + i);
      store_vector(table + i, scales | zeros);
    }
    for (; i < count; ++i) table[i] = same_bits<u32>(groups.scale(i)) | groups.zero(i);
    const indexed_source<Isa> source{codes, from.bits == 4, from.group_of + span.column, table,
                                     count};
    if constexpr (std::is_same_v<T, bf16>) {
      indexed_writer writer{source, rounding};
      if (source.nibbles) return write_runs(to, span.count, 0, unbounded, writer);
    }
    compute(source, unbounded);
  }

  template <class Source>
  BERTH_SIMD void compute(const Source& source, i64 block) const {
    arithmetic_writer<Isa, Source> writer{source, rounding};
    write_runs(to, span.count, span.column, block, writer);
  }
};

template <class T, class Codes>
void decode_runs(T* to, const Codes& from, const coded_span& span, dtype rounding) {
  with_host_isa<cpu_isa::avx512, isa_for<T>>([&](auto isa) {
    if constexpr (isa() >= cpu_isa::avx2) run_decoder<isa(), T>{to, span, rounding}(from);
  });
}

/// A type that the vector loops do not write goes through floats, in pieces that stay in the cache.
template <class Codes>
void decode_runs(view to, const Codes& from, const coded_span& span) {
  const dtype rounding = from.rounding == to.type ? dtype::f32 : from.rounding;
  if (to.type == dtype::f32) return decode_runs(to.as<float>(), from, span, rounding);
  if (multiplies_bf16(to.type)) return decode_runs(to.as<bf16>(), from, span, rounding);
  constexpr i64 piece = 2048;
  alignas(64) float values[piece];
  for (i64 at = 0; at < span.count; at += piece) {
    const i64 count = smaller(piece, span.count - at);
    decode_runs(values, from, {span.expert, span.columns, span.row, span.column + at, count},
                rounding);
    write_elements(to + at, values, count, 1);
  }
}

template <class T, class Codes>
void multiply_runs(float* sums, const T* x, const Codes& from, i64 blocks_per_row,
                   const coded_span& first, i64 count) {
  with_host_isa<cpu_isa::avx512, isa_for<T>>([&](auto isa) {
    if constexpr (isa() >= cpu_isa::avx2) {
      with_blocks(from, table_product<isa(), T>{sums, x, from.codes, first.columns, blocks_per_row,
                                                first.row, count, from.rounding});
    }
  });
}
#endif
#endif

/// `host_decoders::multiply`, for 4-bit codes in whole runs and blocks.
inline bool multiply_span([[maybe_unused]] float* sums, [[maybe_unused]] view x,
                          [[maybe_unused]] const coded_matrix& from,
                          [[maybe_unused]] const coded_span& first, [[maybe_unused]] i64 count) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  const auto multiply = [&](const auto& codes, i64 blocks_per_row) {
    if (host_isa() < cpu_isa::avx2 || first.columns % code_run != 0 || !has_runs(codes))
      return false;
    if (x.type == dtype::bf16)
      multiply_runs(sums, x.as<bf16>(), codes, blocks_per_row, first, count);
    else
      multiply_runs(sums, x.as<float>(), codes, blocks_per_row, first, count);
    return true;
  };
  if (from.has_nibbles()) {
    const auto& codes = from.of<nibble_codes>(first.expert);
    return first.columns % codes.block == 0 && multiply(codes, first.columns / codes.block);
  }
  if (from.coding == weight_coding::affine4) {
    const auto& codes = from.of<affine_codes>(first.expert);
    return multiply(codes, codes.groups);
  }
#endif
  return false;
}

/// `host_decoders::decode`, for every format.
inline void decode_span(view to, const coded_matrix& from, const coded_span& span) {
#ifndef __CUDA_ARCH__
  const auto part = [&](i64 first, i64 end) {
    return coded_span{span.expert, span.columns, span.row, span.column + first, end - first};
  };
  i64 done = 0;
#ifdef __x86_64__
  from.visit(
      [&](const auto& codes) {
        if (host_isa() < cpu_isa::avx2 || !has_runs(codes)) return;
        // A table's blocks are counted from the start of the matrix, and others from the row's.
        const i64 first = (from.has_nibbles() ? span.row * span.columns : 0) + span.column;
        const i64 head = smaller(round_up(first, code_run) - first, span.count);
        done = head + (span.count - head) / code_run * code_run;
        if (head > 0) decode_packs(to, from, part(0, head));
        if (done > head) decode_runs(to + head, codes, part(head, done));
      },
      span.expert);
#endif
  if (done < span.count) decode_packs(to + done, from, part(done, span.count));
#endif
}

template <>
inline void run_on_cpu<dequantize_kernel>(device& target, const void* erased) {
  const auto& job = *static_cast<const dequantize_kernel*>(erased);
  const grid size = job.extent();
  const i64 piece = smaller<i64>(size.columns, 1 << 15), pieces = divide_up(size.columns, piece);
  const auto spans = [job, piece, pieces](i64 first, i64 last) {
    const stack_window& window = job.window;
    for (i64 item = first; item < last; ++item) {
      const i64 row = item / pieces, column = item % pieces * piece;
      const i64 expert = window.expert_of(row / window.size.rows);
      if (expert < 0) continue;
      decode_span(job.out.row(row) + column, job.from,
                  {expert, job.columns, window.top + row % window.size.rows, window.left + column,
                   smaller(piece, window.size.columns - column)});
    }
  };
  static_cast<cpu_device&>(target).enqueue_ranges(size.rows * pieces, piece, spans);
}

}  // namespace berth::detail
