// Vector loops that read a row of codes in runs of 32 values. The values are those of
// math/codes.hpp, bit for bit.
//
// A writer's `start(block)` takes up a block's scale, and its `write(to, at)` then stores the run
// that begins `at` values into the span.
#pragma once

#include <berth/detail/backend/cpu/nibble_table.hpp>

#include <array>
#include <bit>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
namespace berth::detail {

inline constexpr int code_run = 32;

/// Writes `count` values, of which the first is value `first` of a sequence of blocks. All three
/// sizes are multiples of `code_run`.
template <class T, class Writer>
BERTH_SIMD void write_runs(T* to, i64 count, i64 first, i64 block, Writer& writer) {
  if (block == code_run) {
    for (i64 at = 0, index = first / code_run; at < count; at += code_run) {
      writer.start(index++);
      writer.write(to + at, at);
    }
    return;
  }
  for (i64 at = 0, index = first / block, left = block - first % block; at < count;
       ++index, left = block) {
    writer.start(index);
    const i64 end = smaller(count, at + left);
    do {
      writer.write(to + at, at);
      at += code_run;
    } while (at < end);
  }
}

// The blocks of 4-bit codes.

struct bitsandbytes_blocks {
  nibble_codes from;
  int outer_shift;

  BERTH_SIMD block_levels operator[](i64 block) const {
    return {from.levels, from.scale_levels == nullptr
                             ? from.scale_of<false>(block, 0)
                             : from.scale_of<true>(block, block >> outer_shift)};
  }
};

struct fp4_blocks {
  const float *levels, *scale_levels;
  const u8* scales;

  BERTH_SIMD block_levels operator[](i64 block) const {
    return {levels, scale_levels[scales[block]]};
  }
};

/// The groups from those of `row` on.
struct affine_groups {
  affine_groups(const affine_codes& from, i64 row)
      : scales(from.scales + row * from.groups),
        zeros(from.zeros == nullptr ? middles + from.bits / 8 : from.zeros + row * from.groups),
        zeros_mask(from.zeros == nullptr ? 0 : -1) {}

  BERTH_SIMD u32 zero(i64 group) const { return zeros[group & zeros_mask]; }

  BERTH_AVX2 float scale(i64 group) const {
    if (scales.type == dtype::bf16) [[likely]]
      return scales.as<bf16>()[group];
    if (scales.type == dtype::f32) return scales.as<float>()[group];
    auto value = same_bits<float>(u32{scales.as<u16>()[group]});
    asm("vcvtph2ps %0, %0" : "+x"(value));
    return value;
  }

  /// At 4 bits, the levels minus the zero point are a window of the integers from -15 to 15.
  BERTH_SIMD block_levels operator[](i64 group) const {
    return {integers.data() + (15 - zero(group)), scale(group)};
  }

  static constexpr u8 middles[] = {8, 128};
  static constexpr std::array<float, 31> integers = [] {
    std::array<float, 31> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<float>(i) - 15;
    return all;
  }();

  view scales;
  const u8* zeros;
  i64 zeros_mask;  ///< 0 if all groups have one zero point
};

/// The table of the block that a run lies in. With `Pair`, a run holds two blocks of 16.
template <cpu_isa Isa, class T, bool Pair>
struct run_table {
  static constexpr int blocks = Pair ? 2 : 1, per_vector = simd<Isa>::lanes * per_word<T>;
  nibble_table<Isa, T> first, second;

  /// Unless `Exact`, bf16 subnormals become zero, as they do in the dot product.
  template <bool Exact, class Blocks>
  BERTH_SIMD void set(const Blocks& all, i64 block, dtype rounding) {
    if constexpr (std::is_same_v<T, bf16>) {
      floats16 low, high;
      first.scale(low, all[block], rounding);
      if constexpr (Pair) first.scale(high, all[block + 1], rounding);
      if constexpr (Exact)
        round_exactly(first.values, low, Pair ? high : low);
      else
        round_to_bf16(first.values, low, Pair ? high : low);
    } else {
      first.set(all[block], rounding);
      if constexpr (Pair) second.set(all[block + 1], rounding);
    }
  }

  /// The vector that starts at value `i` of the run whose codes are at `codes`.
  BERTH_SIMD void get(simd<Isa>::words& to, const u8* codes, int i) const {
    if constexpr (std::is_same_v<T, bf16>)
      first.template look_up<Pair>(to, codes);
    else
      (Pair && i >= 16 ? second : first).look_up(to, codes + i / 2);
  }
};

template <cpu_isa Isa, class T, class Blocks, bool Pair>
struct table_writer {
  const u8* codes;
  Blocks blocks;
  i64 first_block;
  dtype rounding;
  run_table<Isa, T, Pair> table{};

  BERTH_SIMD void start(i64 index) {
    table.template set<true>(blocks, first_block + table.blocks * index, rounding);
  }

  BERTH_SIMD void write(T* to, i64 at) const {
    BERTH_UNROLL_ALWAYS
    for (int i = 0; i < code_run; i += table.per_vector) {
      typename simd<Isa>::words values;
      table.get(values, codes + (at >> 1), i);
      store_vector(to + i, values);
    }
  }
};

/// Calls `user.look_up<Pair>(blocks, size)`, where `size` values share a `run_table`.
template <class User>
BERTH_SIMD void with_blocks(const nibble_codes& from, const User& user) {
  if (from.outer_block != unbounded) {
    const int shift = std::countr_zero(static_cast<u64>(from.outer_block));
    return user.template look_up<false>(bitsandbytes_blocks{from, shift}, from.block);
  }
  const fp4_blocks blocks{from.levels, from.scale_levels, from.scales.as<u8>()};
  if (from.block == 16) return user.template look_up<true>(blocks, code_run);
  user.template look_up<false>(blocks, from.block);
}

template <class User>
BERTH_SIMD void with_blocks(const affine_codes& from, const User& user) {
  if (from.group == 16) return user.template look_up<true>(affine_groups(from, 0), code_run);
  user.template look_up<false>(affine_groups(from, 0), from.group);
}

/// Writes `count` 4-bit values, which start at value `first` counted from `first_block`.
template <cpu_isa Isa, class T>
struct table_span {
  T* to;
  const u8* codes;
  i64 first_block, first, count;
  dtype rounding;

  template <bool Pair, class Blocks>
  BERTH_SIMD void look_up(const Blocks& blocks, i64 size) const {
    table_writer<Isa, T, Blocks, Pair> writer{codes, blocks, first_block, rounding};
    write_runs(to, count, first, size, writer);
  }
};

/// One row times `count` rows of 4-bit codes from `first` on, four at a time. The sums have the
/// order of `dot_gemm`'s.
template <cpu_isa Isa, class T>
struct table_product {
  float* sums;
  const T* x;
  const u8* codes;
  i64 columns, blocks_per_row, first, count;
  dtype rounding;

  template <bool Pair, class Blocks>
  BERTH_SIMD void look_up(const Blocks& given, i64 size) const {
    const Blocks blocks = given;
    using table = run_table<Isa, T, Pair>;
    for (i64 tile = 0; tile < count; tile += 4) {
      // A partial tile repeats the last row.
      const auto rows = generate<4>([&](int o) { return first + smaller(tile + o, count - 1); });
      const auto starts = each([&](i64 row) { return codes + row * (columns / 2); }, rows);
      const auto ahead = reinterpret_cast<std::uintptr_t>(starts[0]) +
                         static_cast<std::uintptr_t>(larger<i64>(2 * columns, 4096));
      typename simd<Isa>::floats totals[4] = {};
      for (i64 at = 0, block = 0; at < columns; block += table::blocks) {
        table tables[4];
        BERTH_UNROLL_ALWAYS
        for (int o = 0; o < 4; ++o)
          tables[o].template set<false>(blocks, rows[o] * blocks_per_row + block, rounding);
        const i64 end = smaller(columns, at + size);
        do {
          // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the matrix
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + 2 * static_cast<u64>(at)));
          BERTH_UNROLL_ALWAYS
          for (int i = 0; i < code_run; i += table::per_vector) {
            typename simd<Isa>::words left, right;
            load_vector(left, x + at + i);
            BERTH_UNROLL_ALWAYS
            for (int o = 0; o < 4; ++o) {
              tables[o].get(right, starts[o] + (at >> 1), i);
              add_products<T>(totals[o], left, right);
            }
          }
          at += code_run;
        } while (at < end);
      }
      store_totals(sums + tile, totals);
    }
  }
};

/// 32 values as bf16. Those that pass through f16 are not subnormal.
BERTH_SIMD void round_run(words16& to, floats16& low, floats16& high, dtype rounding) {
  if (rounding != dtype::f16) return round_exactly(to, low, high);
  round_through_f16(low);
  round_through_f16(high);
  round_to_bf16(to, low, high);
}

/// Computes each value. A source's `get(to, at)` gives a vector before the rounding.
template <cpu_isa Isa, class Source>
struct arithmetic_writer {
  Source source;
  dtype rounding;

  BERTH_SIMD void start(i64 block) { source.start(block); }

  BERTH_SIMD void write(float* to, i64 at) const {
    BERTH_UNROLL_ALWAYS
    for (int i = 0; i < code_run; i += simd<Isa>::lanes) {
      typename simd<Isa>::floats values;
      source.get(values, at + i);
      round_through<Isa>(rounding, values);
      store_vector(to + i, values);
    }
  }

  BERTH_SIMD void write(bf16* to, i64 at) const {
    floats16 low, high;
    source.get(low, at);
    source.get(high, at + 16);
    words16 values;
    round_run(values, low, high, rounding);
    store_vector(to, values);
  }
};

BERTH_AVX2 inline void load_bytes(words8& to, const u8* from) {
  words8 found;
  asm("vpmovzxbd %1, %0" : "=x"(found) : "m"(*reinterpret_cast<const u8(*)[8]>(from)));
  to = found;
}

BERTH_AVX512 inline void load_bytes(words16& to, const u8* from) {
  words16 found;
  asm("vpmovzxbd %1, %0" : "=v"(found) : "m"(*reinterpret_cast<const u8(*)[16]>(from)));
  to = found;
}

BERTH_AVX2 inline void widen_f16(floats8& to, const words4& halves) {
  floats8 found;
  asm("vcvtph2ps %1, %0" : "=x"(found) : "x"(halves));
  to = found;
}

BERTH_AVX512 inline void widen_f16(floats16& to, const words8& halves) {
  floats16 found;
  asm("vcvtph2ps %1, %0" : "=v"(found) : "v"(halves));
  to = found;
}

/// Loads 16-bit values as the bits of floats.
template <cpu_isa Isa>
BERTH_SIMD void load_scales(typename simd<Isa>::words& to, view from) {
  if (from.type == dtype::bf16) return load_widened(to, from.as<bf16>());
  typename simd<Isa == cpu_isa::avx2 ? cpu_isa::baseline : cpu_isa::avx2>::words halves;
  load_vector(halves, from.data);
  typename simd<Isa>::floats found;
  widen_f16(found, halves);
  to = reinterpret_cast<simd<Isa>::words>(found);
}

/// Turns pairs of sign-extended FP8 codes into f16 with a 256th of their values, subnormals
/// included. Only the NaN code carries into the exponent's top bit.
template <class Words>
BERTH_SIMD void e4m3_to_f16(Words& pairs) {
  pairs = pairs << 7 & 0xBF80BF80;
  pairs |= (pairs + 0x00800080) & 0x40004000;
}

/// Loads a 256th of each value.
BERTH_AVX2 inline void load_e4m3(floats8& to, const u8* from) {
  words4 pairs;
  asm("vpmovsxbw %1, %0" : "=x"(pairs) : "m"(*reinterpret_cast<const u8(*)[8]>(from)));
  e4m3_to_f16(pairs);
  widen_f16(to, pairs);
}

BERTH_AVX512 inline void load_e4m3(floats16& to, const u8* from) {
  words8 pairs;
  asm("vpmovsxbw %1, %0" : "=v"(pairs) : "m"(*reinterpret_cast<const u8(*)[16]>(from)));
  e4m3_to_f16(pairs);
  widen_f16(to, pairs);
}

/// Converts lanes that hold signed integers.
template <class Floats, class Words>
BERTH_SIMD void to_floats(Floats& to, const Words& integers) {
  using signed_words = decltype(integers < Words{});
  to = __builtin_convertvector(reinterpret_cast<signed_words>(integers), Floats);
}

template <cpu_isa Isa, bool Integer>
struct tile_source {
  const u8* codes;
  const float* scales;
  float scale = 0;

  BERTH_SIMD void start(i64 tile) { scale = Integer ? scales[tile] : 256 * scales[tile]; }

  BERTH_SIMD void get(simd<Isa>::floats& to, i64 at) const {
    if constexpr (Integer) {
      typename simd<Isa>::words found;
      load_bytes(found, codes + at);
      to_floats(to, (found ^ 128) - 128);
      to = to * scale * (1.0F / 127);
    } else {
      load_e4m3(to, codes + at);
      to *= scale;
    }
  }
};

template <cpu_isa Isa>
struct affine8_source {
  const u8* codes;
  affine_groups groups;
  float scale = 0;
  typename simd<Isa>::words zero{};

  BERTH_SIMD void start(i64 group) {
    scale = groups.scale(group);
    broadcast(zero, groups.zero(group));
  }

  BERTH_SIMD void get(simd<Isa>::floats& to, i64 at) const {
    typename simd<Isa>::words found;
    load_bytes(found, codes + at);
    to_floats(to, found - zero);
    to *= scale;
  }
};

/// Each lane becomes the entry of `table` that its `index` names. The table is readable up to a
/// multiple of 32 entries.
BERTH_AVX2 inline void gather(words8& to, const u32* table, i64 /*size*/, const u16* index) {
  to = words8{table[index[0]], table[index[1]], table[index[2]], table[index[3]],
              table[index[4]], table[index[5]], table[index[6]], table[index[7]]};
}

/// Each lane becomes the entry of `table` that the low 5 bits of its `index` name.
BERTH_AVX512 inline void permute(words16& to, const u32* table, const words16& index) {
  words16 low, high;
  load_vector(low, table);
  load_vector(high, table + 16);
  asm("vpermt2d %2, %1, %0" : "+v"(low) : "v"(index), "v"(high));
  to = low;
}

/// A permutation for each 32 entries takes the place of the slow gather instruction.
BERTH_AVX512 inline void gather(words16& to, const u32* table, i64 size, const words16& index) {
  words16 found;
  permute(found, table, index);
  for (u32 first = 32; first < size; first += 32) {
    words16 later;
    permute(later, table + first, index);
    found = (index & 0xFFFF) >= first ? later : found;
  }
  to = found;
}

BERTH_AVX512 inline void gather(words16& to, const u32* table, i64 size, const u16* index) {
  words16 wanted;
  asm("vpmovzxwd %1, %0" : "=v"(wanted) : "m"(*reinterpret_cast<const u16(*)[16]>(index)));
  gather(to, table, size, wanted);
}

/// Act-order, where each column has a group of its own choosing.
template <cpu_isa Isa>
struct indexed_source {
  using floats = simd<Isa>::floats;
  using words = simd<Isa>::words;
  const u8* codes;
  bool nibbles;
  const u16* group_of;
  const u32* groups;  ///< a 16-bit scale as a float, with the zero point in its empty low byte
  i64 count;

  BERTH_SIMD void start(i64 /*block*/) {}

  BERTH_SIMD void get(floats& to, i64 at) const {
    words found, own;
    if (nibbles) {
      load_nibbles(found, codes + (at >> 1));
      found &= 15;
    } else {
      load_bytes(found, codes + at);
    }
    gather(own, groups, count, group_of + at);
    value(to, found, own);
  }

  /// Both integers go into the mantissa of 2^23.
  BERTH_SIMD static void value(floats& to, const words& code, const words& group) {
    to = (reinterpret_cast<floats>(code | 0x4B000000) -
          reinterpret_cast<floats>((group & 255) | 0x4B000000)) *
         reinterpret_cast<floats>(group & 0xFFFFFF00);
  }
};

/// Its usual case, from 4 bits to bf16. Taking the even and the odd values apart saves shuffles.
struct indexed_writer {
  indexed_source<cpu_isa::avx512> source;
  dtype rounding;

  BERTH_SIMD void start(i64 /*block*/) {}

  BERTH_SIMD void write(bf16* to, i64 at) const {
    words16 bytes, pairs, own, halves;
    floats16 even, odd;
    load_bytes(bytes, source.codes + (at >> 1));
    load_vector(pairs, source.group_of + at);
    gather(own, source.groups, source.count, pairs);
    source.value(even, bytes >> 4, own);
    gather(own, source.groups, source.count, pairs >> 16);
    source.value(odd, bytes & 15, own);
    round_run(halves, even, odd, rounding);
    store_interleaved(to, halves);
  }
};

}  // namespace berth::detail
#endif
