// Vector loops that dequantize a row in runs of 32 values. The values are those of math/codes.hpp,
// bit for bit.
//
// A writer's `start(block)` takes up a block's scale, and its `write(to, at)` then stores the run
// that begins `at` values into the span.
#pragma once

#include <berth/detail/backend/cpu/nibble_table.hpp>

#include <array>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
namespace berth::detail {

inline constexpr int code_run = 32;

/// Writes `count` values, of which the first is value `first` of a sequence of blocks. All three
/// sizes are multiples of `code_run`.
template <class T, class Writer>
BERTH_SIMD void write_runs(T* to, i64 count, i64 first, i64 block, Writer& writer) {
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

/// The groups of one row.
struct affine_groups {
  affine_groups(const affine_codes& from, i64 row)
      : scales(from.scales + row * from.groups),
        zeros(from.zeros == nullptr ? nullptr : from.zeros + row * from.groups),
        middle(from.middle()) {}

  BERTH_SIMD u32 zero(i64 group) const { return zeros == nullptr ? middle : zeros[group]; }

  BERTH_AVX2 float scale(i64 group) const {
    if (scales.type == dtype::bf16) return scales.as<bf16>()[group];
    if (scales.type == dtype::f32) return scales.as<float>()[group];
    auto value = same_bits<float>(u32{scales.as<u16>()[group]});
    asm("vcvtph2ps %0, %0" : "+x"(value));
    return value;
  }

  /// At 4 bits, the levels minus the zero point are a window of the integers from -15 to 15.
  BERTH_SIMD block_levels operator[](i64 group) const {
    return {integers.data() + (15 - zero(group)), scale(group)};
  }

  static constexpr std::array<float, 31> integers = [] {
    std::array<float, 31> all{};
    for (float next = -15; float& each : all) each = next++;
    return all;
  }();

  view scales;
  const u8* zeros;
  u32 middle;
};

/// Looks codes up in their block's table. With `Pair`, a run holds two blocks of 16.
template <cpu_isa Isa, class T, class Blocks, bool Pair>
struct table_writer {
  const u8* codes;
  Blocks blocks;
  dtype rounding;
  nibble_table<Isa, T> first{}, second{};

  BERTH_SIMD void start(i64 block) {
    if constexpr (std::is_same_v<T, bf16>) {
      floats16 low, high;
      first.scale(low, blocks[Pair ? 2 * block : block], rounding);
      if constexpr (Pair) first.scale(high, blocks[2 * block + 1], rounding);
      round_exactly(first.values, low, Pair ? high : low);
    } else {
      first.set(blocks[Pair ? 2 * block : block], rounding);
      if constexpr (Pair) second.set(blocks[2 * block + 1], rounding);
    }
  }

  BERTH_SIMD void write(T* to, i64 at) const {
    BERTH_UNROLL_ALWAYS
    for (int i = 0; i < code_run; i += simd<Isa>::lanes * per_word<T>) {
      typename simd<Isa>::words values;
      const u8* own = codes + (at >> 1) + i / 2;
      if constexpr (std::is_same_v<T, bf16>)
        first.template look_up<Pair>(values, own);
      else
        (Pair && i >= 16 ? second : first).look_up(values, own);
      store_vector(to + i, values);
    }
  }
};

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
    if (rounding == dtype::f16) {
      round_through_f16(low);
      round_through_f16(high);
    }
    words16 values;
    round_exactly(values, low, high);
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
  floats8 found;
  asm("vcvtph2ps %1, %0" : "=x"(found) : "x"(pairs));
  to = found;
}

BERTH_AVX512 inline void load_e4m3(floats16& to, const u8* from) {
  words8 pairs;
  asm("vpmovsxbw %1, %0" : "=v"(pairs) : "m"(*reinterpret_cast<const u8(*)[16]>(from)));
  e4m3_to_f16(pairs);
  floats16 found;
  asm("vcvtph2ps %1, %0" : "=v"(found) : "v"(pairs));
  to = found;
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
BERTH_AVX512 inline void gather(words16& to, const u32* table, i64 size, const u16* index) {
  words16 wanted, found;
  asm("vpmovzxwd %1, %0" : "=v"(wanted) : "m"(*reinterpret_cast<const u16(*)[16]>(index)));
  permute(found, table, wanted);
  for (u32 first = 32; first < size; first += 32) {
    words16 later;
    permute(later, table + first, wanted);
    found = wanted >= first ? later : found;
  }
  to = found;
}

/// Act-order, where each column has a group of its own choosing.
template <cpu_isa Isa>
struct indexed_source {
  const u8* codes;
  bool nibbles;
  const u16* group_of;
  const u32* groups;  ///< a 16-bit scale as a float, with the zero point in its empty low byte
  i64 count;

  BERTH_SIMD void start(i64 /*block*/) {}

  BERTH_SIMD void get(simd<Isa>::floats& to, i64 at) const {
    typename simd<Isa>::words found, own;
    if (nibbles) {
      load_nibbles(found, codes + (at >> 1));
      found &= 15;
    } else {
      load_bytes(found, codes + at);
    }
    gather(own, groups, count, group_of + at);
    to_floats(to, found - (own & 255));
    to *= reinterpret_cast<simd<Isa>::floats>(own & 0xFFFFFF00);
  }
};

}  // namespace berth::detail
#endif
