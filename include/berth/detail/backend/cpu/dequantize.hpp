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
    const u8* codes = from.codes + first / 2;
    if (from.outer_block != unbounded) {
      const int shift = std::countr_zero(static_cast<u64>(from.outer_block));
      return look_up<false>(codes, bitsandbytes_blocks{from, shift}, first, from.block);
    }
    const fp4_blocks blocks{from.levels, from.scale_levels, from.scales.as<u8>()};
    if (from.block == 16) return look_up<true>(codes, blocks, first, code_run);
    look_up<false>(codes, blocks, first, from.block);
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
    if (from.group_of != nullptr) {
      alignas(64) u32 table[most_gathered_groups];
      for (i64 i = 0; i < round_up(from.groups, 32); ++i)
        table[i] = i < from.groups ? same_bits<u32>(groups.scale(i)) | groups.zero(i) : 0;
      return compute(indexed_source<Isa>{codes, from.bits == 4, from.group_of + span.column, table,
                                         from.groups},
                     unbounded);
    }
    if (from.bits == 8) return compute(affine8_source<Isa>{codes, groups}, from.group);
    if (from.group == 16) return look_up<true>(codes, groups, span.column, code_run);
    look_up<false>(codes, groups, span.column, from.group);
  }

  template <bool Pair, class Blocks>
  BERTH_SIMD void look_up(const u8* codes, const Blocks& blocks, i64 first, i64 block) const {
    table_writer<Isa, T, Blocks, Pair> writer{codes, blocks, rounding};
    write_runs(to, span.count, first, block, writer);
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
#endif
#endif

/// The `span_decoder` of every format.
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
