// Attention by a library's fused kernels, with packed rows cut into few shapes.
#pragma once

#include <berth/backend/attention.hpp>
#include <berth/backend/copy.hpp>
#include <berth/backend/map.hpp>

#include <bit>
#include <numeric>

namespace berth::detail {

/// One forward pass, and what it leaves for the backward pass.
class fused_attention {
 public:
  /// Neighbouring rows that one launch takes.
  struct piece {
    attention_plan plan;
    i64 first = 0, tokens = 0;
    std::vector<i64> lengths{};
    attention_kernel* kernel = nullptr;
    attention_arrays kept{};
  };

  /// A kernel is compiled for each plan, so sizes are rounded up. The number of rows cannot be, as
  /// cuDNN before 9.25 takes no empty row; it is split into powers of two.
  static std::vector<piece> cut(const attention_kind& kind, std::vector<i64> lengths) {
    std::erase(lengths, 0);
    std::vector<piece> pieces;
    i64 first = 0;
    for (auto row = lengths.begin(); row != lengths.end();) {
      const auto other = [&](i64 length) { return !kind.ragged && length != *row; };
      const i64 rows =
          power_below(smaller<i64>(std::find_if(row, lengths.end(), other) - row, 256));
      const i64 longest = *std::max_element(row, row + rows);
      const i64 tokens = std::accumulate(row, row + rows, i64{0});
      const i64 length = kind.ragged ? power_above(longest) : padded_length(longest);
      pieces.push_back({{kind, rows, length, kind.ragged ? power_above(tokens) : rows * length},
                        first,
                        tokens,
                        {row, row + rows}});
      first += tokens;
      row += rows;
    }
    return pieces;
  }

  /// Whole tiles of 128, and at most four sizes between two powers of two.
  static i64 padded_length(i64 length) {
    return round_up(length, larger(tile, power_below(length) / 4));
  }

  /// Each piece has its kernel.
  explicit fused_attention(std::vector<piece> pieces) : pieces_(std::move(pieces)) {}

  array forward(const array& q, const array& k, const array& v) {
    array out = allocate_like(q);
    for (piece& at : pieces_) {
      at.kept.statistics = filled(q.place(), dtype::f32, {at.plan.tokens, q.extents[1]}, 0.0F);
      if (at.plan.kind.ragged) describe_rows(at, q.place());
      attention_arrays data = with_inputs(at, q, k, v);
      data.out = output(at, out);
      at.kernel->forward(data);
      unpad(at, out, data.out);
    }
    return out;
  }

  /// The gradients by q, k and v.
  std::array<array, 3> backward(const array& q, const array& k, const array& v, const array& out,
                                const array& gradient) const {
    std::array<array, 3> all{allocate_like(q), allocate_like(k), allocate_like(v)};
    for (const piece& at : pieces_) {
      attention_arrays data = with_inputs(at, q, k, v);
      data.out = input(at, out);
      data.d_out = input(at, gradient);
      const std::array own{&data.dq, &data.dk, &data.dv};
      for (std::size_t i = 0; i < 3; ++i) *own[i] = output(at, all[i]);
      at.kernel->backward(data);
      for (std::size_t i = 0; i < 3; ++i) unpad(at, all[i], *own[i]);
    }
    return all;
  }

 private:
  static constexpr i64 tile = 128;

  static i64 power_below(i64 n) { return static_cast<i64>(std::bit_floor(static_cast<u64>(n))); }
  static i64 power_above(i64 n) { return n <= tile ? tile : 2 * power_below(n - 1); }

  // Padding needs no mask: no real token sees a later one, and a padded one's gradient is 0.
  static bool is_padded(const piece& at) {
    return !at.plan.kind.ragged && at.tokens != at.plan.tokens;
  }

  /// The real tokens of `x`, which is the piece's own, as [rows, length, heads, d].
  static array real_part(const piece& at, const array& x) {
    const shape rows{at.plan.rows, x.extents[0] / at.plan.rows, x.extents[1], x.extents[2]};
    return sliced(reshaped(x, rows), 1, 0, at.lengths[0]);
  }

  static array output(const piece& at, const array& all) {
    if (!is_padded(at)) return sliced(all, 0, at.first, at.tokens);
    return allocate(all.place(), all.type, {at.plan.tokens, all.extents[1], all.extents[2]});
  }

  static array input(const piece& at, const array& all) {
    const array own = sliced(all, 0, at.first, at.tokens);
    if (!is_padded(at)) {
      const bool aligned = reinterpret_cast<std::uintptr_t>(own.read().data) % 16 == 0;
      return aligned ? as_dense(own) : copied(own, own.type);
    }
    array wide = output(at, all);
    map_into(wide, formula::copy, 0.0F);
    assign(real_part(at, wide), real_part(at, own));
    return wide;
  }

  static void unpad(const piece& at, const array& all, const array& own) {
    if (is_padded(at))
      assign(real_part(at, sliced(all, 0, at.first, at.tokens)), real_part(at, own));
  }

  static attention_arrays with_inputs(const piece& at, const array& q, const array& k,
                                      const array& v) {
    attention_arrays data = at.kept;
    data.q = input(at, q);
    data.k = input(at, k);
    data.v = input(at, v);
    return data;
  }

  static void describe_rows(piece& at, device& place) {
    const attention_kind& kind = at.plan.kind;
    const i64 rows = at.plan.rows;
    const i64 room = round_up(rows + 1, 2);
    std::vector<i64> starts;
    for (const i64 step :
         {kind.heads * kind.head_size, kind.key_heads * kind.head_size, kind.heads}) {
      starts.push_back(0);
      for (const i64 length : at.lengths) starts.push_back(starts.back() + length * step);
      if (room > rows + 1) starts.push_back(0);
    }
    const array all = upload(place, dtype::i64, {3 * room}, starts.data());
    at.kept.query_starts = sliced(all, 0, 0, rows + 1);
    at.kept.key_starts = sliced(all, 0, room, rows + 1);
    at.kept.statistic_starts = sliced(all, 0, 2 * room, rows + 1);
    std::vector<std::int32_t> lengths;
    lengths.reserve(at.lengths.size());
    for (const i64 length : at.lengths) lengths.push_back(static_cast<std::int32_t>(length));
    at.kept.lengths = upload(place, dtype::i32, {rows}, lengths.data());
  }

  std::vector<piece> pieces_;
};

}  // namespace berth::detail
