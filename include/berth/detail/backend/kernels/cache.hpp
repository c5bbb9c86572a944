// The kernels of the key-value cache. Its array is [2 * key heads, slots, d]: keys, then values.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/attention.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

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

/// Stores the keys and values of whole prompts, or of one more token of each sequence.
struct cache_store_kernel {
  BERTH_SHARED static constexpr const char* name = "cache store";
  static constexpr bool by_row = false;
  matrix_view k, v;
  cache_view cache;
  i64 count, spacing;  ///< it takes so many sequences, which are so far apart
  i64 step;            ///< the tokens that have followed the prompts, or -1 for the prompts
  i64 kept;            ///< the most tokens of a sequence to store, which are its last ones

  BERTH_HOST_DEVICE grid extent() const { return {count * kept * 2 * cache.key_heads, cache.size}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 plane = row % (2 * cache.key_heads), item = row / (2 * cache.key_heads);
    const cached_sequence& own = cache.sequences[item / kept * spacing];
    const i64 position = own.prompt + step - item % kept;
    if (position < 0) return;
    const i64 token = step < 0 ? own.first_token - cache.sequences[0].first_token + position : item;
    const view from = plane < cache.key_heads
                          ? k.row(token) + plane * cache.size
                          : v.row(token) + (plane - cache.key_heads) * cache.size;
    team.store(cache.at(plane, own.slot_of(position)) + column, cache.size - column,
               team.load(from + column, cache.size - column));
  }
};

/// Attention of each sequence's newest token. A team takes one head, and a part of `span` keys.
/// With several parts, `merge_parts_kernel` finishes the work.
struct cache_attention_kernel {
  BERTH_SHARED static constexpr const char* name = "cache attention";
  static constexpr bool by_row = true;
  matrix_view q, out;
  cache_view cache;
  attention_rule rule;
  i64 count, heads, step, parts, span;
  float* scores;    ///< [rows, span]
  float* mixtures;  ///< [rows, d], each part's own result
  float* log_sums;  ///< [rows], of the exponentials of its scores

  /// A GPU gives a thread eight columns, and so one key.
  BERTH_HOST_DEVICE grid extent() const {
    return {count * heads * parts, 8 * span, divide_up(cache.size, 4)};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 d = cache.size;
    const i64 sequence = row / parts / heads, head = row / parts % heads;
    const i64 plane = head / (heads / cache.key_heads);
    const cached_sequence own = cache.sequences[sequence];
    const key_range seen = rule.seen_from(own.prompt + step, own.prompt + step + 1);
    const i64 first = seen.first + row % parts * span, keys = smaller(span, seen.end - first);
    const i64 thread = team.first() / Team::width, threads = team.step() / Team::width;
    const view query = q.row(sequence) + head * d;
    float* weights = scores + row * span;

    float top = -infinity;
    for (i64 j = thread; j < keys; j += threads) {
      const view key = cache.at(plane, own.slot_of(first + j));
      float score = 0;
      for (i64 at = 0; at < d; at += Team::width)
        score += dot(team.load(query + at, d - at), team.load(key + at, d - at));
      score *= rule.scale;
      if (rule.softcap != 0) score = rule.softcap * hyperbolic_tangent(score / rule.softcap);
      weights[j] = score;
      top = larger(top, score);
    }
    top = team.reduce(top, larger_value{});
    float sum = 0;
    for (i64 j = thread; j < keys; j += threads) sum += weights[j] = exponential(weights[j] - top);
    sum = team.reduce(sum, add_values{});

    const view to =
        parts == 1 ? out.row(sequence) + head * d : view{mixtures + row * d, dtype::f32};
    for (i64 at = team.first(); at < d; at += team.step()) {
      pack<float, Team::width> mixed{};
      for (i64 j = 0; j < keys; ++j) {
        const view value = cache.at(cache.key_heads + plane, own.slot_of(first + j));
        mixed = each([w = weights[j]](float so_far, float v) { return so_far + w * v; }, mixed,
                     team.load(value + at, d - at));
      }
      team.store(to + at, d - at, scaled(mixed, keys > 0 ? 1 / sum : 0));
    }
    if (parts > 1 && team.leader()) log_sums[row] = keys > 0 ? top + logf(sum) : -infinity;
  }
};

/// A row is one head of one sequence.
struct merge_parts_kernel {
  BERTH_SHARED static constexpr const char* name = "merge parts";
  static constexpr bool by_row = false;
  float *mixtures, *log_sums;
  matrix_view out;
  i64 heads;
  grid size;  ///< its depth is the parts

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 d = size.columns, first = row * size.depth, end = first + size.depth;
    float top = -infinity;
    for (i64 part = first; part < end; ++part) top = larger(top, log_sums[part]);
    pack<float, Team::width> mixed{};
    float sum = 0;
    for (i64 part = first; part < end; ++part) {
      const float share = exponential(log_sums[part] - top);
      sum += share;
      mixed = each([share](float so_far, float v) { return so_far + share * v; }, mixed,
                   team.load(view{mixtures + part * d + column, dtype::f32}, d - column));
    }
    team.store(out.row(row / heads) + (row % heads * d + column), d - column,
               scaled(mixed, 1 / sum));
  }
};

}  // namespace berth::detail
