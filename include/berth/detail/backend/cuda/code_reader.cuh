// Reads quantized codes eight values at a time, in few instructions. The values are those of
// math/codes.hpp, bit for bit.
//
// A reader needs a matrix for which `readable_in_runs` holds. Positions count packs of eight
// values. All threads of a block construct the reader, and pass a barrier before they call
// `values`. Loading is separate from decoding, so that a kernel can keep loads in flight.
#pragma once

#include <berth/detail/backend/cuda/typed_team.cuh>
#include <berth/detail/math/codes.hpp>

namespace berth::detail {

/// `rounded_to` for a type known at compile time, which takes far fewer cycles.
template <class T>
__device__ pack<float, 8> rounded_as(const pack<float, 8>& values) {
  return each([](T value) { return static_cast<float>(value); },
              same_bits<pack<T, 8>>(in_pairs<T>(values)));
}

/// Passes values through the type `rounding`, unless they are about to become a `T` anyway.
template <class T>
__device__ pack<float, 8> rounded_for(dtype rounding, const pack<float, 8>& values) {
  if (!std::is_same_v<T, bf16> && rounding == dtype::bf16) return rounded_as<bf16>(values);
  if (!std::is_same_v<T, f16> && rounding == dtype::f16) return rounded_as<f16>(values);
  return values;
}

/// Where a row's codes and scales start.
struct code_row {
  u32 first_pack, first_scale;
};

__device__ inline int log_of(i64 power_of_two) {
  return __popcll(static_cast<u64>(power_of_two - 1));
}

/// 2^23 + a byte of `word`. The byte goes into the mantissa, since a conversion has an eighth of
/// the throughput.
__device__ inline float biased_byte(u32 word, int byte) {
  return same_bits<float>(__byte_perm(word, 0x4B000000U, 0x7440U + static_cast<u32>(byte)));
}

/// The same for value `lane` of eight 4-bit codes.
__device__ inline float biased_nibble(u32 codes, int lane) {
  return biased_byte((lane % 2 == 0 ? codes >> 4 : codes) & 0x0F0F0F0FU, lane / 2);
}

template <weight_coding Coding>
class code_reader {
 public:
  using codes_type = byte_codes;
  using pack_codes = uint2;
  using stored_scale = float;

  __device__ code_reader(const byte_codes& from, i64 columns)
      : from_(from),
        packs_(static_cast<u32>(columns / 8)),
        shift_(from.tiles_across == 1 ? 31 : log_of(from.tile_columns / 8)) {}

  __device__ dtype rounding() const { return from_.rounding; }

  __device__ code_row row_at(u32 row) const {
    return {row * packs_,
            row / static_cast<u32>(from_.tile_rows) * static_cast<u32>(from_.tiles_across)};
  }

  __device__ const pack_codes* address(code_row row, u32 at) const {
    return reinterpret_cast<const pack_codes*>(from_.codes) + (row.first_pack + at);
  }

  __device__ float load_scale(code_row row, u32 at) const {
    return __ldg(from_.scales + (row.first_scale + (at >> shift_)));
  }

  __device__ float scale_of(float stored) const {
    return Coding == weight_coding::int8 ? stored : 256 * stored;
  }

  /// Dequantized values, before they are rounded.
  __device__ pack<float, 8> values(uint2 codes, float scale) const {
    return generate<8>([&](int lane) {
      const u32 word = lane < 4 ? codes.x : codes.y;
      return Coding == weight_coding::int8 ? integer_in(word, lane % 4) * scale * (1.0F / 127)
                                           : e4m3_in(word, lane % 4) * scale;
    });
  }

 private:
  __device__ static float integer_in(u32 word, int byte) {
    return biased_byte(word ^ 0x80808080U, byte) - (0x1p23F + 128);
  }

  /// Returns the value / 256, which is what its bits mean in f16, subnormals included. Two codes
  /// are converted at once. Only the NaN code carries into the exponent's top bit.
  __device__ static float e4m3_in(u32 word, int byte) {
    const u32 pair = __byte_perm(word, 0, byte < 2 ? 0x1404U : 0x3424U);
    const u32 sizes = pair >> 1 & 0x3F803F80U;
    const u32 halves = (pair & 0x80008000U) | sizes | ((sizes + 0x00800080U) & 0x40004000U);
    return same_bits<pack<f16, 2>>(halves)[byte % 2];
  }

  byte_codes from_;
  u32 packs_;
  int shift_;
};

template <>
class code_reader<weight_coding::nibbles> {
 public:
  using codes_type = nibble_codes;
  using pack_codes = u32;

  /// Under double quantization an outer scale and a code, and otherwise only the scale.
  struct stored_scale {
    float factor;
    u32 code;
  };

  __device__ code_reader(const nibble_codes& from, i64 columns)
      : from_(from),
        packs_(static_cast<u32>(columns / 8)),
        factors_(nested() ? from.outer_scales : from.scales.as<float>()),
        factor_shift_(smaller(log_of(from.block / 8) + log_of(from.outer_block), 31)),
        code_shift_(nested() ? smaller(log_of(from.block / 8), 31) : 31) {
    // The 16 levels sit in 16 banks, so look-ups never conflict.
    alignas(256) __shared__ float levels[16];
    if (threadIdx.x < 16) levels[threadIdx.x] = from.levels[threadIdx.x];
    levels_ = static_cast<u32>(__cvta_generic_to_shared(levels));
  }

  __device__ dtype rounding() const { return from_.rounding; }
  __device__ code_row row_at(u32 row) const { return {row * packs_, 0}; }

  __device__ const pack_codes* address(code_row row, u32 at) const {
    return reinterpret_cast<const pack_codes*>(from_.codes) + (row.first_pack + at);
  }

  /// Both loads are unconditional: a branch here would make the thread wait for them.
  __device__ stored_scale load_scale(code_row row, u32 at) const {
    const u32 index = row.first_pack + at;
    return {__ldg(factors_ + (index >> factor_shift_)),
            __ldg(from_.scales.as<u8>() + (index >> code_shift_))};
  }

  __device__ float scale_of(stored_scale stored) const {
    if (!nested()) return stored.factor;
    return nested_scale(__ldg(from_.scale_levels + stored.code), stored.factor, from_.offset);
  }

  /// Dequantized values, before they are rounded.
  __device__ pack<float, 8> values(u32 codes, float scale) const {
    // Each byte here is the low byte of a level's address, so one permute builds that address.
    const u32 even = codes >> 2 & 0x3C3C3C3CU, odd = codes << 2 & 0x3C3C3C3CU;
    return generate<8>([&](int lane) {
      const u32 level =
          __byte_perm(lane % 2 == 0 ? even : odd, levels_, 0x7650U + static_cast<u32>(lane / 2));
      return *static_cast<const float*>(__cvta_shared_to_generic(level)) * scale;
    });
  }

 protected:
  __device__ bool nested() const { return from_.scale_levels != nullptr; }

  nibble_codes from_;
  u32 packs_;
  const float* factors_;
  int factor_shift_, code_shift_;
  u32 levels_;  ///< their address in shared memory
};

/// For few rows, where a load of 16 bytes holds two blocks. `at` is a multiple of 4.
template <>
class code_reader<weight_coding::nvfp4> : public code_reader<weight_coding::nibbles> {
 public:
  using stored_scale = u32;

  __device__ code_reader(const nibble_codes& from, i64 columns)
      : code_reader<weight_coding::nibbles>(from, columns) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): chosen at compile time
  __device__ u32 load_scale(code_row row, u32 at) const {
    return __ldg(from_.scales.as<u16>() + (row.first_pack + at) / 4);
  }

  __device__ pack<float, 2> scale_of(u32 codes) const {
    return {__ldg(from_.scale_levels + (codes & 255)), __ldg(from_.scale_levels + (codes >> 8))};
  }
};

/// Affine codes with 16-bit scales. `Packed` holds eight codes.
template <class Packed>
class affine_reader {
 public:
  using codes_type = affine_codes;
  using pack_codes = Packed;

  struct stored_scale {
    u32 bits, zero;
  };
  struct group_scale {
    float factor, biased_zero;
  };

  __device__ affine_reader(const affine_codes& from, i64 columns)
      : from_(from),
        packs_(static_cast<u32>(columns / 8)),
        shift_(from.groups == 1 ? 31 : log_of(from.group / 8)) {}

  __device__ dtype rounding() const { return from_.rounding; }

  __device__ code_row row_at(u32 row) const {
    return {row * packs_, row * static_cast<u32>(from_.groups)};
  }

  __device__ const pack_codes* address(code_row row, u32 at) const {
    return reinterpret_cast<const pack_codes*>(from_.codes) + (row.first_pack + at);
  }

  /// `index` counts the groups of all rows.
  __device__ stored_scale load_group(u32 index) const {
    return {__ldg(from_.scales.as<u16>() + index),
            from_.zeros == nullptr ? u32{1} << (sizeof(Packed) - 1) : __ldg(from_.zeros + index)};
  }

  __device__ stored_scale load_scale(code_row row, u32 at) const {
    return load_group(row.first_scale + (at >> shift_));
  }

  __device__ group_scale scale_of(stored_scale stored) const {
    const float half = same_bits<f16>(static_cast<u16>(stored.bits));
    return {from_.rounding == dtype::f16 ? half : same_bits<float>(stored.bits << 16),
            same_bits<float>(stored.zero | 0x4B000000U)};
  }

  /// Before the rounding.
  __device__ static float value(pack_codes codes, int lane, group_scale scale) {
    float code = 0;
    if constexpr (std::is_same_v<Packed, u32>)
      code = biased_nibble(codes, lane);
    else
      code = biased_byte(lane < 4 ? codes.x : codes.y, lane % 4);
    return (code - scale.biased_zero) * scale.factor;
  }

  __device__ pack<float, 8> values(pack_codes codes, group_scale scale) const {
    return generate<8>([&](int lane) { return value(codes, lane, scale); });
  }

 protected:
  affine_codes from_;
  u32 packs_;
  int shift_;
};

template <>
class code_reader<weight_coding::affine4> : public affine_reader<u32> {
 public:
  using affine_reader::affine_reader;
};

template <>
class code_reader<weight_coding::affine8> : public affine_reader<uint2> {
 public:
  using affine_reader::affine_reader;
};

/// Act-order: each value gathers its own scale. A warp's lanes are in one row, whose scales take a
/// few cache lines.
template <>
class code_reader<weight_coding::indexed4> : public affine_reader<u32> {
 public:
  using affine_reader::affine_reader;

  struct stored_scale {
    uint4 groups;
    u32 first;
  };

  /// The groups of a pack's columns.
  __device__ uint4 load_groups(u32 at) const {
    return __ldg(reinterpret_cast<const uint4*>(from_.group_of) + at);
  }

  __device__ static u32 group_in(uint4 groups, int lane) {
    return same_bits<pack<u32, 4>>(groups)[lane / 2] >> (lane % 2 * 16) & 0xFFFFU;
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): chosen at compile time
  __device__ stored_scale load_scale(code_row row, u32 at) const {
    return {load_groups(at), row.first_scale};
  }

  __device__ stored_scale scale_of(stored_scale stored) const { return stored; }

  __device__ pack<float, 8> values(u32 codes, stored_scale stored) const {
    return generate<8>([&](int lane) {
      const u32 index = stored.first + group_in(stored.groups, lane);
      return value(codes, lane, affine_reader::scale_of(load_group(index)));
    });
  }
};

}  // namespace berth::detail
