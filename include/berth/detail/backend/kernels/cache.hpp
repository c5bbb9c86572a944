// The kernels of the KV cache. Its array is [2 * KV heads, slots, d]: keys, then values.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/attention.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

struct slot_run {
  i64 first, count;
};

/// Where a sequence's tokens are kept. Those before `own_from` are in slots that the samples of a
/// prompt share. The others are in a ring, which only a window makes wrap around.
struct cached_sequence {
  i64 first_token, prompt;  ///< where its prompt starts among all prompts, and how long it is
  i64 shared_slot;          ///< that position 0 would have, if a window did not leave it out
  i64 own_from, own_slot, own_count;

  BERTH_HOST_DEVICE i64 slot_of(i64 position) const {
    if (position < own_from) return shared_slot + position;
    const i64 at = position - own_from;
    return own_slot + (at < own_count ? at : at % own_count);
  }

  /// The slots of as many of `keys` as are adjacent, from the first on.
  BERTH_HOST_DEVICE slot_run run_of(key_range keys) const {
    const i64 first = slot_of(keys.first);
    const i64 room = keys.first < own_from ? own_from - keys.first : own_slot + own_count - first;
    return {first, smaller(room, keys.end - keys.first)};
  }
};

struct cache_view {
  view first;
  i64 key_heads, slots, size;
  const cached_sequence* sequences;

  /// Planes from `key_heads` on hold values.
  BERTH_HOST_DEVICE view at(i64 plane, i64 slot) const {
    return first + (plane * slots + slot) * size;
  }
};

/// Prefill: stores the keys and values of whole prompts.
struct cache_store_kernel {
  BERTH_SHARED static constexpr const char* name = "cache store";
  static constexpr bool by_row = false;
  matrix_view k, v;
  cache_view cache;
  i64 count, spacing;  ///< it takes so many sequences, which are so far apart
  i64 kept;            ///< the most tokens of a sequence to store, which are its last ones

  BERTH_HOST_DEVICE grid extent() const { return {count * kept * 2 * cache.key_heads, cache.size}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 plane = row % (2 * cache.key_heads), item = row / (2 * cache.key_heads);
    const cached_sequence& own = cache.sequences[item / kept * spacing];
    const i64 position = own.prompt - 1 - item % kept;
    if (position < 0) return;
    const i64 token = own.first_token - cache.sequences[0].first_token + position;
    const view from = plane < cache.key_heads
                          ? k.row(token) + plane * cache.size
                          : v.row(token) + (plane - cache.key_heads) * cache.size;
    team.store(cache.at(plane, own.slot_of(position)) + column, cache.size - column,
               team.load(from + column, cache.size - column));
  }
};

/// The state of an online softmax over some keys, for a pack of one head's columns.
template <int Width>
struct partial_attention {
  float top = -0x1.fffffep127F;  ///< the largest score; finite, so that differences are never NaN
  float sum = 0;                 ///< of exp(score - top)
  pack<float, Width> mixed{};    ///< the values, weighted by those terms

  BERTH_HOST_DEVICE void merge(const partial_attention& other) {
    const float both = larger(top, other.top);
    const float own = fast_exponential(top - both), theirs = fast_exponential(other.top - both);
    top = both;
    sum = own * sum + theirs * other.sum;
    mixed = each([=](float a, float b) { return own * a + theirs * b; }, mixed, other.mixed);
  }

  /// Zeros if there was no key.
  BERTH_HOST_DEVICE pack<float, Width> result() const {
    return scaled(mixed, sum == 0 ? 0 : 1 / sum);
  }
};

/// Stores each sequence's newest token, and computes its split-KV attention. A unit of work is one
/// sequence, one KV head and one split of `span` keys, with all the query heads of that group. With
/// several splits, `merge_splits_kernel` finishes the work. Each back end has a loop of its own.
struct cache_attention_kernel {
  BERTH_SHARED static constexpr const char* name = "cache attention";
  static constexpr bool by_row = true;
  matrix_view q, k, v, out;
  cache_view cache;
  attention_rule rule;
  i64 count, heads, step, splits, span;
  i64 keys;         ///< that all sequences see together
  float* mixtures;  ///< [count, heads, splits, d], each split's own result
  float* log_sums;  ///< [count, heads, splits], each split's log-sum-exp; optional for one

  struct unit {
    i64 sequence, key_head, split;
    key_range keys;   ///< empty in the last splits of a short sequence
    bool has_newest;  ///< it must call `store_newest` before it reads the cache
  };

  /// A row is a unit.
  BERTH_HOST_DEVICE grid extent() const {
    return {count * cache.key_heads * splits, cache.size, 2 * span * group()};
  }

  /// The query heads that share a KV head.
  BERTH_HOST_DEVICE i64 group() const { return heads / cache.key_heads; }

  BERTH_HOST_DEVICE unit unit_at(i64 index) const {
    const i64 plane = index / splits, sequence = plane / cache.key_heads;
    const i64 split = index - plane * splits, position = cache.sequences[sequence].prompt + step;
    const key_range seen = rule.seen_from(position, position + 1);
    const i64 first = seen.first + split * span;
    return {sequence,
            plane - sequence * cache.key_heads,
            split,
            {first, smaller(first + span, seen.end)},
            first <= position && position < first + span};
  }

  /// No other unit reads that slot.
  template <class Team>
  BERTH_HOST_DEVICE void store_newest(const Team& team, const unit& own) const {
    const i64 d = cache.size, slot = cache.sequences[own.sequence].slot_of(own.keys.end - 1);
    for (i64 at = team.first(); at < d; at += team.step()) {
      const auto key = team.load(k.row(own.sequence) + (own.key_head * d + at), d - at);
      const auto value = team.load(v.row(own.sequence) + (own.key_head * d + at), d - at);
      team.store(cache.at(own.key_head, slot) + at, d - at, key);
      team.store(cache.at(cache.key_heads + own.key_head, slot) + at, d - at, value);
    }
  }

  /// A score after the softcap.
  BERTH_HOST_DEVICE float capped(float score) const {
    return rule.softcap == 0 ? score
                             : rule.softcap * hyperbolic_tangent(score * (1 / rule.softcap));
  }

  /// Writes a unit's result for one query head, from `column` on.
  template <class Team>
  BERTH_HOST_DEVICE void store(const Team& team, const unit& own, i64 head, i64 column,
                               const partial_attention<Team::width>& found) const {
    const i64 d = cache.size, row = (own.sequence * heads + head) * splits + own.split;
    const view to =
        splits == 1 ? out.row(own.sequence) + head * d : view{mixtures + row * d, dtype::f32};
    team.store(to + column, d - column, found.result());
    if (log_sums != nullptr && column == 0) log_sums[row] = found.top + logf(found.sum);
  }
};

/// A row is one head of one sequence.
struct merge_splits_kernel {
  BERTH_SHARED static constexpr const char* name = "merge splits";
  static constexpr bool by_row = false;
  float *mixtures, *log_sums;
  matrix_view out;
  i64 heads;
  grid size;   ///< its depth is the splits
  float* lse;  ///< optional: of each row

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    store(team, row, column, merged(team, row, column, 0, 1));
  }

  /// Of the splits `first`, `first + stride`, and so on.
  template <class Team>
  BERTH_HOST_DEVICE partial_attention<Team::width> merged(const Team& team, i64 row, i64 column,
                                                          i64 first, i64 stride) const {
    partial_attention<Team::width> all;
    for (i64 at = row * size.depth + first; at < (row + 1) * size.depth; at += stride) {
      const view mixture{mixtures + at * size.columns + column, dtype::f32};
      all.merge({log_sums[at], 1, team.load(mixture, size.columns - column)});
    }
    return all;
  }

  template <class Team>
  BERTH_HOST_DEVICE void store(const Team& team, i64 row, i64 column,
                               const partial_attention<Team::width>& all) const {
    team.store(out.row(row / heads) + (row % heads * size.columns + column), size.columns - column,
               all.result());
    if (lse != nullptr && column == 0) lse[row] = all.top + logf(all.sum);
  }
};

}  // namespace berth::detail
