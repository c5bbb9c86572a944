// Attention by a library's fused kernels, with packed rows cut into few shapes.
#pragma once

#include <berth/backend/attention.hpp>
#include <berth/nn/detail/margins.hpp>
#include <berth/nn/detail/padded_rows.hpp>

#include <bit>
#include <numeric>

namespace berth::detail {

/// One forward pass, and what it leaves for the backward pass.
class fused_attention {
 public:
  /// Whole tiles of 128, and at most four sizes between two powers of two.
  static i64 padded_length(i64 length) {
    return round_up(length, larger(attention_tile, power_below(length) / 4));
  }

  /// Whether a kernel that is not ragged takes these rows where they lie.
  static bool are_whole(const std::vector<i64>& lengths) {
    return std::ranges::all_of(lengths, [&](i64 length) {
      return length == lengths[0] && length == padded_length(length);
    });
  }

  /// No row is empty. Rows that need padding need a `kind` without gaps.
  fused_attention(device& place, const attention_kind& kind, const std::vector<i64>& lengths)
      : kind_(kind) {
    if (kind.ragged || are_whole(lengths)) {
      batches_.push_back({std::nullopt, cut(lengths)});
      return;
    }
    // Many tiny rows would otherwise need a hundred times their own memory.
    const i64 tokens = larger<i64>(std::accumulate(lengths.begin(), lengths.end(), i64{0}), 2048);
    const padding_rule rule{padded_length, [tokens](i64 length) { return tokens / length; }};
    for (const padded_rows& rows : padded_rows::share_out(place, lengths, rule))
      batches_.push_back({rows, cut(std::vector(std::size_t(rows.rows()), rows.length()))});
  }

  /// Asks `find(plan)` for each kernel. Returns false as soon as that gives null.
  template <class Find>
  bool find_kernels(Find find) {
    for (batch& each : batches_) {
      for (piece& at : each.pieces) {
        at.kernel = find(at.plan);
        if (at.kernel == nullptr) return false;
      }
    }
    return true;
  }

  void forward(const attention_arrays& data) {
    device& place = data.q.place();
    for (batch& each : batches_) {
      for (piece& at : each.pieces) {
        at.kept.statistics = allocate(place, dtype::f32, {at.plan.tokens, kind_.heads});
        if (kind_.ragged) describe_rows(at, place);
      }
    }
    run(data, {&arrays::q, &arrays::k, &arrays::v}, {&arrays::out}, &attention_kernel::forward);
  }

  void backward(const attention_arrays& data) const {
    run(data, {&arrays::q, &arrays::k, &arrays::v, &arrays::out, &arrays::d_out},
        {&arrays::dq, &arrays::dk, &arrays::dv}, &attention_kernel::backward);
  }

 private:
  using arrays = attention_arrays;
  using members = std::vector<array arrays::*>;

  /// Neighbouring rows that one launch takes.
  struct piece {
    attention_plan plan;
    i64 first = 0, tokens = 0;
    std::vector<i64> lengths{};
    attention_kernel* kernel = nullptr;
    attention_arrays kept{};
  };

  struct batch {
    std::optional<padded_rows> padded;  ///< nothing for rows that stay where they are
    std::vector<piece> pieces;
  };

  static i64 power_below(i64 n) { return static_cast<i64>(std::bit_floor(static_cast<u64>(n))); }
  static i64 power_above(i64 n) { return larger(attention_tile, 2 * power_below(n - 1)); }

  /// A kernel is compiled for each plan, so sizes are rounded up. The number of rows cannot be, as
  /// cuDNN before 9.25 takes no empty row; it is split into powers of two.
  std::vector<piece> cut(const std::vector<i64>& lengths) const {
    const i64 longest = std::ranges::max(lengths);
    std::vector<piece> pieces;
    i64 first = 0;
    for (auto row = lengths.begin(); row != lengths.end();) {
      const i64 rows = power_below(smaller<i64>(lengths.end() - row, 256));
      const i64 tokens = std::accumulate(row, row + rows, i64{0});
      pieces.push_back({kind_.ragged
                            ? attention_plan{kind_, rows, power_above(longest), power_above(tokens)}
                            : attention_plan{kind_, rows, longest, tokens},
                        first,
                        tokens,
                        {row, row + rows}});
      first += tokens;
      row += rows;
    }
    return pieces;
  }

  void run(const arrays& given, const members& inputs, const members& outputs,
           void (attention_kernel::*pass)(const arrays&)) const {
    for (const batch& each : batches_) {
      arrays laid_out;
      const auto reads = lay_out(each, given, inputs, laid_out);
      const auto writes = lay_out(each, given, outputs, laid_out);
      if (each.padded)
        each.padded->pad(reads, 1);
      else
        for (const auto& [own, copy] : reads) assign(copy, own);
      for (const piece& at : each.pieces) {
        arrays data = at.kept;
        for (const members& list : {inputs, outputs}) {
          for (const auto member : list)
            data.*member = sliced(laid_out.*member, 0, at.first, at.tokens);
        }
        (at.kernel->*pass)(data);
      }
      if (each.padded)
        each.padded->unpad(writes, 1);
      else
        for (const auto& [own, copy] : writes) assign(own, copy);
    }
  }

  /// Gives `laid_out` these arrays as the kernels take them, and returns those that are new ones.
  std::vector<padded_rows::pair> lay_out(const batch& each, const arrays& given,
                                         const members& list, arrays& laid_out) const {
    std::vector<padded_rows::pair> copies;
    for (const auto member : list) {
      const array& own = laid_out.*member = given.*member;
      const i64 stride = kind_.strides.of(member);
      const bool aligned = reinterpret_cast<std::uintptr_t>(own.read().data) % 16 == 0;
      if (!each.padded && aligned && own.strides[0] == stride) continue;
      const i64 tokens = each.padded ? each.padded->rows() * each.padded->length() : own.extents[0];
      laid_out.*member = as_heads(
          allocate_strided(own.place(), own.type, tokens, own.extents[1] * kind_.head_size, stride),
          kind_.head_size);
      copies.emplace_back(given.*member, laid_out.*member);
    }
    return copies;
  }

  void describe_rows(piece& at, device& place) const {
    map_into(at.kept.statistics, formula::copy, 0.0F);  // the kernel writes only the real tokens'
    const i64 rows = at.plan.rows;
    const i64 room = round_up(rows + 1, 2);  // each list starts at a multiple of 16 bytes
    const std::array steps{kind_.strides.query, kind_.strides.key, kind_.strides.result,
                           kind_.heads};
    std::vector<i64> starts;
    for (const i64 step : steps) {
      starts.push_back(0);
      for (const i64 length : at.lengths) starts.push_back(starts.back() + length * step);
      if (room > rows + 1) starts.push_back(0);
    }
    const array all = upload(place, dtype::i64, {std::ssize(starts)}, starts.data());
    i64 first = 0;
    for (array* list : {&at.kept.query_starts, &at.kept.key_starts, &at.kept.result_starts,
                        &at.kept.statistic_starts})
      *list = sliced(all, 0, std::exchange(first, first + room), rows + 1);
    std::vector<std::int32_t> lengths;
    lengths.reserve(at.lengths.size());
    for (const i64 length : at.lengths) lengths.push_back(static_cast<std::int32_t>(length));
    at.kept.lengths = upload(place, dtype::i32, {rows}, lengths.data());
  }

  attention_kind kind_;
  std::vector<batch> batches_;
};

}  // namespace berth::detail
