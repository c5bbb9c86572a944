// The kernels around attention's GEMMs: padding sequences to one length, and the softmax.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/attention.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

/// One sequence's tokens among the packed ones.
struct sequence_span {
  token_counts first, length;
};

/// Copies some sequences of several arrays to [groups, sequences, length, span], with zeros after
/// each sequence's end, or copies them back. A token's values are `groups` runs of `span`.
struct pad_sequences_kernel {
  BERTH_SHARED static constexpr const char* name = "pad rows";
  static constexpr bool by_row = false;
  static constexpr int most_operands = 5;

  struct operand {
    matrix_view packed{};
    view padded{};
    i64 span = 0;
  };

  operand operands[most_operands];
  const sequence_span* spans = nullptr;
  i64 sequences = 0, length = 0, groups = 1, widest = 0;
  bool by_key = false, back = false;

  BERTH_HOST_DEVICE grid extent() const { return {sequences * length * groups, widest, 2}; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    BERTH_UNROLL
    for (operand& each : operands) {
      list_rows(f, each.packed);
      f(each.padded, each.span);
    }
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 slot = item / groups;
    const i64 group = item - slot * groups;
    const i64 sequence = slot / length;
    const i64 position = slot - sequence * length;
    const sequence_span& own = spans[sequence];
    const bool real = position < (by_key ? own.length.keys : own.length.queries);
    if (back && !real) return;
    const i64 token = real ? (by_key ? own.first.keys : own.first.queries) + position : 0;
    BERTH_UNROLL
    for (const operand& each : operands) {
      const i64 rest = each.span - column;
      if (rest <= 0) continue;
      const view packed = each.packed.row(token) + (group * each.span + column);
      const view padded = each.padded + ((group * sequences * length + slot) * each.span + column);
      team.store(back ? packed : padded, rest, team.load(back ? padded : packed, real ? rest : 0));
    }
  }
};

/// [sequences, heads, queries, keys], with dense keys.
struct score_view {
  view data{};
  i64 sequence = 0, head = 0, query = 0;  ///< strides
};

/// The softmax of a block of scores, laid out as [KV head, sequence, query, group, key], and with
/// `d_probabilities` its backward too. What a query does not see gets 0, as does all of a padded
/// one.
struct attention_softmax_kernel {
  BERTH_SHARED static constexpr const char* name = "attention softmax";
  static constexpr bool by_row = true;
  matrix_view scores{};  ///< float, and overwritten
  matrix_view probabilities{};
  matrix_view d_probabilities{};  ///< float
  matrix_view d_scores{};
  float* lse = nullptr;          ///< optional: [packed queries, heads]
  const float* d_lse = nullptr;  ///< likewise
  score_view bias{}, d_bias{};   ///< optional, and only for sequences of one length
  attention_rule rule{};
  const sequence_span* spans = nullptr;
  i64 sequences = 0;
  token_counts first{};  ///< the block's first query and key
  i64 queries = 0, group = 0, heads = 0;
  grid size{};

  BERTH_HOST_DEVICE grid extent() const { return size; }

  /// The columns that a line's query sees.
  BERTH_HOST_DEVICE key_range visible(i64 line) const {
    const i64 slot = line / group;
    const i64 query = first.queries + slot % queries;
    const token_counts length = spans[slot / queries % sequences].length;
    const key_range keys = rule.seen_from(query + length.keys - length.queries, length.keys);
    if (query >= length.queries || keys.first >= keys.end) return {};
    return {keys.first - first.keys, keys.end - first.keys};
  }

  /// Where a line's log-sum-exp is.
  BERTH_HOST_DEVICE i64 lse_index(i64 line) const {
    const i64 slot = line / group, plane = slot / queries;
    const i64 token = spans[plane % sequences].first.queries + first.queries + slot % queries;
    return token * heads + plane / sequences * group + line % group;
  }

  /// A line's part of `scores`, from the block's first key on.
  BERTH_HOST_DEVICE view line_in(const score_view& all, i64 line) const {
    const i64 at = lse_index(line), token = at / heads, length = spans[0].length.queries;
    return all.data + (token / length * all.sequence + at % heads * all.head +
                       token % length * all.query + first.keys);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    using values = pack<float, Team::width>;
    const key_range seen = visible(row);
    const view line = scores.row(row);
    const float cap = rule.softcap;
    const view own_bias = bias.data && seen.end > 0 ? line_in(bias, row) : view{};
    const auto masked = [&](values given, i64 at) {
      if (own_bias) given = each(add_values{}, given, team.load(own_bias + at, seen.end - at));
      if (at >= seen.first && at + Team::width <= seen.end) return given;
      const auto begin =
          static_cast<int>(larger<i64>(0, smaller<i64>(seen.first - at, Team::width)));
      const auto end = static_cast<int>(larger<i64>(0, smaller<i64>(seen.end - at, Team::width)));
      return generate<Team::width>([&](int lane) {
        return pick(lane < begin, -infinity, pick(lane < end, given[lane], -infinity));
      });
    };
    const auto fetch = [&](view from, i64 at) { return team.load(from + at, size.columns - at); };

    float max = -infinity;
    for (i64 at = team.first(); at < seen.end; at += team.step()) {
      values s = fetch(line, at);
      if (cap != 0) {
        s = each([cap](float x) { return cap * hyperbolic_tangent(x / cap); }, s);
        team.store(line + at, size.columns - at, s);
      }
      max = larger(max, fold(masked(s, at), larger_value{}));
    }
    max = team.reduce(max, larger_value{});
    if (max == -infinity) max = 0;  // the bias hides every key
    const auto powers = [&](const values& s, i64 at) {
      return each([max](float x) { return fast_exponential(x - max); }, masked(s, at));
    };

    // The powers replace the scores, unless the softcap's slope will need those.
    float sum = 0;
    float expected = 0;
    for (i64 at = team.first(); at < seen.end; at += team.step()) {
      const values e = powers(fetch(line, at), at);
      if (cap == 0) team.store(line + at, size.columns - at, e);
      sum += total(e);
      if (d_probabilities)
        expected += dot(e, team.load(d_probabilities.row(row) + at, seen.end - at));
    }
    sum = team.reduce(sum, add_values{});
    const float share = sum == 0 ? 0 : 1 / sum;
    if (d_probabilities) expected = team.reduce(expected, add_values{}) * share;
    if (seen.first < seen.end) {
      if (lse != nullptr && team.first() == 0) lse[lse_index(row)] = max + logf(sum);
      if (d_lse != nullptr) expected -= d_lse[lse_index(row)];
    }

    for (i64 at = team.first(); at < size.columns; at += team.step()) {
      values p{}, ds{};
      if (at < seen.end) {
        const values kept = fetch(line, at);
        p = scaled(cap == 0 ? kept : powers(kept, at), share);
        if (d_probabilities) {
          ds = each([expected](float x, float g) { return x * (g - expected); }, p,
                    team.load(d_probabilities.row(row) + at, seen.end - at));
        }
        if (d_bias.data) team.store(line_in(d_bias, row) + at, seen.end - at, ds);
        if (d_probabilities && cap != 0)
          ds = each([cap](float g, float s) { return g * (1 - (s / cap) * (s / cap)); }, ds, kept);
      }
      team.store(probabilities.row(row) + at, size.columns - at, p);
      if (d_probabilities) team.store(d_scores.row(row) + at, size.columns - at, ds);
    }
  }
};

}  // namespace berth::detail
