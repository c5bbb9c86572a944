// Attention by a library's fused kernels, with packed sequences cut into few shapes.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/nn/detail/padded_batch.hpp>

#include <bit>

namespace berth::detail {

/// One forward pass, and what it leaves for the backward pass.
template <int...>  // as with BERTH_LAZY, for its virtual functions
class fused_attention final : public attention_kernel {
 public:
  /// Whole tiles of 128, and at most four sizes between two powers of two.
  static i64 padded_length(i64 length) {
    return round_up(length, larger(attention_tile, power_below(length) / 4));
  }

  /// Whether a kernel that is not ragged takes these sequences where they lie.
  static bool are_whole(const sequence_lengths& sequences) {
    return std::ranges::all_of(sequences, [&](token_counts sequence) {
      return sequence ==
             token_counts{padded_length(sequences[0].queries), padded_length(sequences[0].keys)};
    });
  }

  /// For the planner: the bytes of the statistics, unless most sequences have under 64 tokens.
  static i64 most_kept(const attention_arrays& data) {
    return 4 * data.q.extents[1] * powers_above({2 * data.q.extents[0], 1}).queries;
  }

  /// For the planner: the padded copies, and cuDNN's workspace, which has dq at its own stride, and
  /// dk and dv for every query head, all in float.
  static i64 most_scratch(const attention_arrays& data) {
    const i64 tokens = larger(data.q.extents[0], least_batch);
    const i64 queries = data.q.extents[1] * data.q.extents[2];
    const i64 keys = data.k.extents[1] * data.k.extents[2];
    const i64 copies = size_of(data.q.type) * tokens * 2 * (queries + keys);
    if (!data.dq) return copies + (data.lse ? 4 * tokens * data.q.extents[1] : 0);
    const i64 lse_terms = data.d_lse ? copies * 3 / 2 : 0;
    const i64 workspace = 4 * (data.q.strides[0] + 2 * queries);
    // Ragged sequences are not padded, but their number is rounded up, and only their keys are
    // copied.
    return lse_terms + larger(2 * copies + tokens * workspace,
                              size_of(data.q.type) * tokens * 4 * keys +
                                  powers_above({data.q.extents[0], 1}).queries * workspace);
  }

  /// Sequences that need padding need a `kind` without gaps.
  fused_attention(device& place, const attention_kind& kind, const sequence_lengths& sequences,
                  attention_bounds bounds)
      // A vision tower's attention is not causal, and the bounds are those of the decoder.
      : kind_(kind), bounds_(kind.rule.causal && !kind.crossed ? bounds : attention_bounds{}) {
    if (kind.ragged || are_whole(sequences)) {
      batches_.push_back({std::nullopt, cut(sequences, longest_of(sequences))});
      return;
    }
    // Many tiny sequences would otherwise need a hundred times their own memory.
    const token_counts all =
        longest_of(std::array{sum_of(sequences), token_counts{least_batch, least_batch}});
    const padding_rule rule{padded_length, [all](token_counts length) {
                              return smaller(all.queries / length.queries, all.keys / length.keys);
                            }};
    for (const padded_batch& padded : padded_batch::batches_of(place, sequences, rule))
      batches_.push_back({padded, cut(padded.sequences(), padded.length())});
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

  void forward(const attention_arrays& data) override {
    device& place = data.q.place();
    for (batch& each : batches_) {
      allocate_statistics(each.pieces, place);
      for (piece& at : each.pieces) {
        if (kind_.masked) describe_lengths(at, place);
        if (kind_.ragged) describe_starts(at, place);
      }
    }
    run(data, {&arrays::q, &arrays::k, &arrays::v}, {&arrays::out}, &attention_kernel::forward);
    if (data.lse) gather_lse(data.lse);
  }

  void backward(const attention_arrays& data) override {
    run_backward(data);
    if (!data.d_lse) return;
    // A library takes no gradient of the log-sum-exp. But it computes p * (d_out v' - d_out . out)
    // from the arrays that it gets, and with these that is p * d_lse, the missing term of d_scores.
    const auto zeros = [](const array& like) {
      return filled(like.place(), like.type, like.extents, 0.0F);
    };
    const arrays term{.q = data.q,
                      .k = data.k,
                      .v = zeros(data.v),
                      .out = zeros(data.q),
                      .d_out = zeros(data.q),
                      .dq = allocate_like(data.q),
                      .dk = allocate_like(data.k),
                      .dv = allocate_like(data.v)};
    map_into(sliced(term.out, 2, 0, 1), formula::multiply, as_heads(data.d_lse, 1), -1.0F);
    map_into(sliced(term.d_out, 2, 0, 1), formula::copy, 1.0F);
    run_backward(term);
    map_into(data.dq, formula::add, data.dq, term.dq);
    map_into(data.dk, formula::add, data.dk, term.dk);
  }

 private:
  static constexpr i64 least_batch = 2048;  ///< tokens that a padded batch may always have

  using arrays = attention_arrays;
  using members = std::vector<arrays::member>;

  /// Neighbouring sequences that one launch takes.
  struct piece {
    attention_plan plan;
    token_counts first, tokens;  ///< in the arrays that the kernel gets
    sequence_lengths sequences;
    attention_kernel* kernel = nullptr;
    attention_arrays kept{};
  };

  struct batch {
    std::optional<padded_batch> padded;  ///< nothing for sequences that stay where they are
    std::vector<piece> pieces;
  };

  static i64 power_below(i64 n) { return static_cast<i64>(std::bit_floor(static_cast<u64>(n))); }
  static token_counts powers_above(token_counts n) {
    const auto above = [](i64 count) { return larger(attention_tile, 2 * power_below(count - 1)); };
    return {above(n.queries), above(n.keys)};
  }

  static i64 of(arrays::member which, token_counts counts) {
    return arrays::is_by_key(which) ? counts.keys : counts.queries;
  }

  /// A kernel is compiled for each plan, so sizes are rounded up. The number of sequences cannot
  /// be, as cuDNN before 9.25 takes no empty sequence; it is split into powers of two.
  std::vector<piece> cut(const sequence_lengths& all, token_counts length) const {
    std::vector<piece> pieces;
    token_counts first;
    for (auto sequence = all.begin(); sequence != all.end();) {
      const i64 count = power_below(smaller<i64>(all.end() - sequence, 256));
      const sequence_lengths sequences(sequence, sequence + count);
      const token_counts tokens = kind_.ragged
                                      ? sum_of(sequences)
                                      : token_counts{count * length.queries, count * length.keys};
      const attention_plan plan = kind_.ragged ? ragged_plan(count, length, tokens)
                                               : attention_plan{kind_, count, length, tokens};
      pieces.push_back({plan, first, tokens, sequences});
      first = sum_of(std::array{first, tokens});
      sequence += count;
    }
    return pieces;
  }

  /// Within a job's bounds, it depends only on the number of sequences.
  attention_plan ragged_plan(i64 sequences, token_counts longest, token_counts tokens) const {
    const auto at_least = [](token_counts own, i64 bound) {
      return powers_above({larger(own.queries, bound), larger(own.keys, bound)});
    };
    const token_counts sequence = at_least(longest, kind_.one_tile ? 0 : bounds_.longest);
    return {kind_, sequences, sequence,
            at_least(tokens, smaller(bounds_.tokens, sequences * sequence.queries))};
  }

  /// Ragged pieces need room up to their bounds, but write only their real tokens' statistics. So
  /// they overlap in one array, in which each starts at a multiple of 16 bytes.
  void allocate_statistics(std::vector<piece>& pieces, device& place) const {
    i64 first = 0, end = 0;
    for (const piece& at : pieces) {
      end = larger(end, first + at.plan.all.queries);
      first += round_up(at.tokens.queries, 4);
    }
    const array all = allocate(place, dtype::f32, {end, kind_.heads});
    if (kind_.masked) map_into(all, formula::copy, 0.0F);
    first = 0;
    for (piece& at : pieces) {
      at.kept.statistics = sliced(all, 0, first, at.plan.all.queries);
      first += round_up(at.tokens.queries, 4);
    }
  }

  /// Copies the library's statistics, which are the log-sum-exp, to packed order.
  void gather_lse(const array& lse) const {
    for (const batch& each : batches_) {
      const array laid_out =
          each.padded
              ? allocate(lse.place(), dtype::f32,
                         {each.padded->count() * each.padded->length().queries, kind_.heads})
              : lse;
      for (const piece& at : each.pieces) {
        const array from = sliced(at.kept.statistics, 0, 0, at.tokens.queries);
        const array to = sliced(laid_out, 0, at.first.queries, at.tokens.queries);
        const i64 count = at.plan.sequences, length = at.plan.length.queries;
        if (kind_.ragged)
          assign(to, from);
        else
          assign(reshaped(to, {count, length, kind_.heads}),
                 transposed(reshaped(from, {count, kind_.heads, length})));
      }
      if (each.padded) each.padded->unpad({{as_heads(lse, 1), laid_out}}, 1);
    }
  }

  void run_backward(const arrays& data) const {
    run(data, {&arrays::q, &arrays::k, &arrays::v, &arrays::out, &arrays::d_out},
        {&arrays::dq, &arrays::dk, &arrays::dv}, &attention_kernel::backward);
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
        for (const auto& copy : reads) assign(copy.padded, copy.packed);
      for (const piece& at : each.pieces) {
        arrays data = at.kept;
        for (const members& list : {inputs, outputs}) {
          for (const auto which : list)
            data.*which = sliced(laid_out.*which, 0, of(which, at.first), of(which, at.tokens));
        }
        (at.kernel->*pass)(data);
      }
      if (each.padded)
        each.padded->unpad(writes, 1);
      else
        for (const auto& copy : writes) assign(copy.packed, copy.padded);
    }
  }

  /// Gives `laid_out` these arrays as the kernels take them, and returns those that are new ones.
  std::vector<padded_batch::pair> lay_out(const batch& each, const arrays& given,
                                          const members& list, arrays& laid_out) const {
    std::vector<padded_batch::pair> copies;
    for (const auto which : list) {
      const array& own = given.*which;
      laid_out.*which = own;
      const i64 stride = kind_.strides.of(which);
      const bool aligned = reinterpret_cast<std::uintptr_t>(own.read_unchecked().data) % 16 == 0;
      if (!each.padded && aligned && own.strides[0] == stride) continue;
      const i64 tokens =
          each.padded ? each.padded->count() * of(which, each.padded->length()) : own.extents[0];
      laid_out.*which = as_heads(
          allocate_strided(own.place(), own.type, tokens, own.extents[1] * kind_.head_size, stride),
          kind_.head_size);
      copies.push_back({own, laid_out.*which, arrays::is_by_key(which)});
    }
    return copies;
  }

  static void describe_lengths(piece& at, device& place) {
    const std::size_t sequences = at.sequences.size();
    const i64 room = round_up(at.plan.sequences, 4);  // each list starts at a multiple of 16 bytes
    std::vector<std::int32_t> lengths(2 * static_cast<std::size_t>(room));
    for (std::size_t i = 0; i < sequences; ++i) {
      lengths[i] = static_cast<std::int32_t>(at.sequences[i].queries);
      lengths[lengths.size() / 2 + i] = static_cast<std::int32_t>(at.sequences[i].keys);
    }
    const array all = upload(place, dtype::i32, {2 * room}, lengths.data());
    at.kept.query_lengths = sliced(all, 0, 0, at.plan.sequences);
    at.kept.key_lengths = sliced(all, 0, room, at.plan.sequences);
  }

  void describe_starts(piece& at, device& place) const {
    const i64 count = at.plan.sequences + 1;
    const i64 room = round_up(count, 2);
    const std::array lists{std::pair{&arrays::query_starts, kind_.strides.query},
                           std::pair{&arrays::key_starts, kind_.strides.key},
                           std::pair{&arrays::result_starts, kind_.strides.result},
                           std::pair{&arrays::statistic_starts, kind_.heads}};
    std::vector<i64> starts;
    for (const auto& [list, step] : lists) {
      starts.push_back(0);
      for (const token_counts sequence : at.sequences)
        starts.push_back(starts.back() +
                         step * (list == &arrays::key_starts ? sequence.keys : sequence.queries));
      if (room > count) starts.push_back(0);
    }
    const array all = upload(place, dtype::i64, {std::ssize(starts)}, starts.data());
    i64 first = 0;
    for (const auto& [list, step] : lists)
      at.kept.*list = sliced(all, 0, std::exchange(first, first + room), count);
  }

  attention_kind kind_;
  attention_bounds bounds_;
  std::vector<batch> batches_;
};

}  // namespace berth::detail
