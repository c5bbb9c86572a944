// Repacks a weight from the layout of its tool into that of math/codes.hpp. One packed matrix at a
// time passes through host memory.
#pragma once

#include <berth/io/detail/packed_weights.hpp>

#include <cstring>

namespace berth::detail {

/// The tools put an even value in the low half of its byte.
constexpr u64 swap_nibbles(u64 bytes) {
  constexpr u64 low = 0x0F0F0F0F0F0F0F0F;
  return (bytes & low) << 4 | (bytes >> 4 & low);
}

/// Nibble j of word i changes places with nibble i of word j.
inline void transpose_nibbles(u32 (&words)[8]) {
  constexpr u32 masks[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
  BERTH_UNROLL_ALWAYS
  for (int level = 0; level < 3; ++level) {
    const int distance = 1 << level;
    BERTH_UNROLL_ALWAYS
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const u32 moved = (words[i] >> 4 * distance ^ words[i + distance]) & masks[level];
      words[i] ^= moved << 4 * distance;
      words[i + distance] ^= moved;
    }
  }
}

/// The field of an AWQ word that holds `output`.
constexpr int awq_field(i64 output) { return static_cast<int>(output % 8 / 2 + output % 2 * 4); }

/// A matrix of bytes in host memory. Its rows may be longer than their contents.
struct host_rows {
  host_rows() = default;
  host_rows(i64 rows, i64 row_bytes)
      : data(static_cast<std::size_t>(round_up(rows * row_bytes, 8))), stride(row_bytes) {}
  /// The rows of the first axis.
  explicit host_rows(const stored_tensor& from)
      : host_rows(from.shape[0], static_cast<i64>(from.bytes) / from.shape[0]) {
    from.read(data.data(), 0, from.bytes);
  }

  template <class T>
  T get(i64 row, i64 column) const {
    T value;
    std::memcpy(&value, data.data() + row * stride + column * i64{sizeof(T)}, sizeof(T));
    return value;
  }

  template <class T>
  void set(i64 row, i64 column, T value) {
    std::memcpy(data.data() + row * stride + column * i64{sizeof(T)}, &value, sizeof(T));
  }

  /// A dense copy of the `size` elements from (`top`, `left`) on.
  BERTH_LAZY array upload_part(device& place, dtype type, i64 top, i64 left,
                               const shape& size) const {
    const i64 width = size[1] * size_of(type);
    if (size.elements() == 0) return allocate(place, type, {0});
    const u8* first = data.data() + top * stride + left * size_of(type);
    if (width == stride) return upload(place, type, {size.elements()}, first);
    std::vector<u8> dense;
    for (i64 row = 0; row < size[0]; ++row)
      dense.insert(dense.end(), first + row * stride, first + row * stride + width);
    return upload(place, type, {size.elements()}, dense.data());
  }

  std::vector<u8> data;
  i64 stride = 0;
};

/// A `columns` x `rows` matrix of `T` whose elements are those of `from`, transposed. It goes in
/// bands, so that both sides stay in the cache.
template <class T>
host_rows transposed_rows(const host_rows& from, i64 rows, i64 columns) {
  host_rows out(columns, rows * i64{sizeof(T)});
  for (i64 band = 0; band < rows; band += 16) {
    for (i64 j = 0; j < columns; ++j) {
      for (i64 i = band; i < smaller(band + 16, rows); ++i) out.set(j, i, from.get<T>(i, j));
    }
  }
  return out;
}

/// One matrix in berth's layout.
class repacked_matrix {
 public:
  /// `index` chooses a matrix of a stack.
  BERTH_LAZY repacked_matrix(const catalog_entry& entry, const quant_layout& layout, i64 index)
      : layout_(layout.matrix()), packed_as_(entry.packed_as) {
    const i64 out = layout_.extents[0], in = layout_.extents[1];
    const auto own = [&](stored_tensor part) {
      if (layout.extents.rank() == 2) return host_rows(part);
      part = part.rows(index, 1);
      part.shape = {out};
      return host_rows(part);
    };
    codes_ = own(entry.main);
    scales_ = own(entry.scales);
    if (packed_as_ == packing::awq) codes_ = awq_codes();
    if (gptq()) codes_ = transposed_rows<u32>(codes_, in / 8, out);
    for (i64 i = 0; layout.bits() == 4 && 8 * i < std::ssize(codes_.data); ++i)
      codes_.set(0, i, swap_nibbles(codes_.get<u64>(0, i)));
    const i64 groups = layout_.tiles()[1];
    if (packed_as_ == packing::awq || gptq()) {
      scales_ = layout.rounding == dtype::f32 ? transposed_rows<u32>(scales_, groups, out)
                                              : transposed_rows<u16>(scales_, groups, out);
    }
    if (entry.zeros) zeros_ = zero_points(host_rows(entry.zeros));
    if (layout.indexed_groups > 0) group_of_ = read_group_index(entry.group_of, groups);
    if (entry.global_scale) global_scale_ = on_the_host<float>(entry.global_scale)[0];
  }

  /// The rows or columns from `first` on, which is a multiple of `shard_alignment`.
  BERTH_LAZY shared_quantized upload_part(device& place, int axis, i64 first, i64 count) const {
    auto q = std::make_shared<quantized_data>(layout_);
    q->extents[axis] = count;
    const i64 top = axis == 0 ? first : 0, left = axis == 1 ? first : 0;
    const i64 first_group = group_of_.empty() ? left / q->block : 0;
    q->codes = codes_.upload_part(place, dtype::u8, top, left * q->bits() / 8,
                                  {q->extents[0], q->row_bytes()});
    q->scales = scales_.upload_part(place, q->scale_type(), top, first_group, q->tiles());
    if (q->has_zeros) q->zeros = zeros_.upload_part(place, dtype::u8, top, first_group, q->tiles());
    if (!group_of_.empty())
      q->group_of = upload(place, dtype::u8, {2 * q->extents[1]}, group_of_.data() + left);
    if (q->affine()) return q;
    auto levels = levels_of(q->format);
    if (packed_as_ == packing::modelopt) levels[8] = 0;  // the other tools give -0
    const float one = 1;
    q->levels = upload(place, dtype::f32, {16}, levels.data());
    q->scale_levels = upload(place, dtype::f32, {256}, scale_levels().data());
    q->outer_scales = upload(place, dtype::f32, {q->outer_count()}, &one);
    return q;
  }

 private:
  bool gptq() const { return packed_as_ == packing::gptq || packed_as_ == packing::gptq_v2; }

  /// AWQ packs eight outputs into a word, so blocks of 8 x 8 codes are transposed.
  host_rows awq_codes() const {
    const i64 out = layout_.extents[0], in = layout_.extents[1], words = divide_up(in, 8);
    host_rows rows(out, 4 * words);
    for (i64 band = 0; band < words; band += 16) {
      for (i64 column = 0; column < out / 8; ++column) {
        for (i64 word = band; word < smaller(band + 16, words); ++word) {
          u32 block[8];
          for (int i = 0; i < 8; ++i)
            block[i] = codes_.get<u32>(smaller(8 * word + i, in - 1), column);
          transpose_nibbles(block);
          for (int o = 0; o < 8; ++o) rows.set(8 * column + o, word, block[awq_field(o)]);
        }
      }
    }
    return rows;
  }

  /// Every tool packs them along the outputs.
  host_rows zero_points(const host_rows& words) const {
    const i64 out = layout_.extents[0], groups = layout_.tiles()[1];
    const int bits = layout_.bits(), per_word = 32 / bits;
    // GPTQ subtracted this from the whole word, so a zero point of 0 borrowed from its neighbour.
    const u32 added = packed_as_ == packing::gptq ? 0x11111111 : 0;
    host_rows zeros(out, groups);
    for (i64 row = 0; row < out; ++row) {
      const i64 own = row / per_word;
      const i64 field = packed_as_ == packing::awq ? awq_field(row) : row % per_word;
      for (i64 group = 0; group < groups; ++group) {
        const u32 word = packed_as_ == packing::compressed ? words.get<u32>(own, group)
                                                           : words.get<u32>(group, own);
        zeros.set(row, group, static_cast<u8>((word + added) >> field * bits & ((1U << bits) - 1)));
      }
    }
    return zeros;
  }

  /// What each byte stands for as an FP4 scale. The global scale is part of it.
  BERTH_LAZY std::array<float, 256> scale_levels() const {
    std::array<float, 256> all{};
    for (u32 code = 0; code < 256; ++code) {
      all[code] = layout_.format == quant_format::mxfp4 ? from_e8m0(static_cast<u8>(code))
                  : packed_as_ == packing::modelopt     ? from_e4m3(code) * global_scale_
                                                        : from_e4m3(code) / global_scale_;
    }
    return all;
  }

  quant_layout layout_;
  packing packed_as_;
  host_rows codes_, scales_, zeros_;
  std::vector<u16> group_of_;
  float global_scale_ = 1;
};

/// Reads a matrix or a stack once, and gives each device its region.
BERTH_LAZY inline std::vector<shared_quantized> read_repacked(const std::vector<device*>& places,
                                                              const catalog_entry& entry,
                                                              const quant_layout& layout,
                                                              const std::vector<region>& regions) {
  const bool stacked = layout.extents.rank() == 3;
  std::vector<std::vector<shared_quantized>> matrices(places.size());
  for (i64 index = 0; index < (stacked ? layout.extents[0] : 1); ++index) {
    const repacked_matrix matrix(entry, layout, index);
    for (std::size_t i = 0; i < places.size(); ++i) {
      const region& own = regions[i];
      const int axis = own.axis - (stacked ? 1 : 0);
      if (axis >= 0)
        matrices[i].push_back(matrix.upload_part(*places[i], axis, own.first, own.count));
      else if (index >= own.first && index < own.first + own.count)
        matrices[i].push_back(matrix.upload_part(*places[i], 0, 0, layout.extents[1]));
    }
  }
  std::vector<shared_quantized> parts;
  for (auto& own : matrices) {
    require(!own.empty(), printable(entry.main.name),
            ": each device needs at least one matrix of a stack");
    parts.push_back(stacked ? stack_of(std::move(own)) : own[0]);
  }
  return parts;
}

}  // namespace berth::detail
