// The kernels of a stable merge sort that keeps only the first entries of each row. Segments
// are sorted first. Each later launch merges pairs of runs, and drops what can no longer be among
// the wanted entries, so the work shrinks once the runs are that long.
#pragma once

#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

struct alignas(16) sort_entry {
  i64 key;       ///< ascends in the wanted order
  i64 position;  ///< in the row
};

/// An integer that orders as `x` does. The two zeros are equal, and every NaN is the largest.
BERTH_HOST_DEVICE inline i64 sort_key(float x) {
  const auto bits = same_bits<std::int32_t>(x);
  const std::int32_t size = bits & 0x7FFFFFFF;
  return pick(size > 0x7F800000, 0x7FFFFFFF, pick(bits < 0, -size, size));
}

template <class Team>
BERTH_HOST_DEVICE pack<i64, Team::width> load_keys(const Team& team, view from, i64 count) {
  if (!is_floating(from.type)) return team.template load<i64>(from, count);
  return each([](float value) { return sort_key(value); }, team.load(from, count));
}

/// Where the sorted runs of rows lie. A row's runs follow each other without gaps.
struct sorted_runs {
  sort_entry* entries;
  i64 length;   ///< of a row
  i64 covered;  ///< elements that a run was chosen from; the last may have had fewer
  i64 kept;     ///< the most entries in a run
  i64 count;    ///< runs in a row

  /// Without `entries`.
  static sorted_runs plan(i64 length, i64 covered, i64 wanted) {
    return {nullptr, length, covered, smaller(covered, wanted), divide_up(length, covered)};
  }

  BERTH_HOST_DEVICE i64 size(i64 run) const {
    return larger<i64>(0, smaller(kept, length - run * covered));
  }
  BERTH_HOST_DEVICE i64 row_size() const { return (count - 1) * kept + size(count - 1); }
  BERTH_HOST_DEVICE sort_entry* start(i64 row, i64 run) const {
    return entries + (row * row_size() + run * kept);
  }
};

/// A thread sorts a segment by insertion. Once its run is full, most elements cost one comparison.
struct sort_segments_kernel {
  BERTH_SHARED static constexpr const char* name = "sort segments";
  static constexpr bool by_row = false;
  static constexpr int host_width = 16;
  matrix_view x;
  sorted_runs out;
  i64 rows;
  bool descending;

  BERTH_HOST_DEVICE grid extent() const { return {rows * out.count, 1, out.covered}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 segment, i64 /*column*/) const {
    const i64 row = segment / out.count;
    const i64 own = segment - row * out.count;
    const i64 end = smaller(out.length, (own + 1) * out.covered);
    sort_entry* run = out.start(row, own);
    const i64 flip = descending ? -1 : 0;
    i64 size = 0;
    i64 worst = 0;
    for (i64 at = own * out.covered; at < end; at += Team::width) {
      const auto keys = load_keys(team, x.row(row) + at, end - at);
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane) {
        const i64 key = keys[lane] ^ flip;
        if ((size == out.kept && key >= worst) || at + lane >= end) continue;
        size = smaller(size + 1, out.kept);
        i64 slot = size - 1;
        BERTH_NO_UNROLL
        for (; slot > 0 && key < run[slot - 1].key; --slot) run[slot] = run[slot - 1];
        run[slot] = {key, at + lane};
        worst = run[size - 1].key;
      }
    }
  }
};

/// A thread sorts a long segment whole, byte by byte from the lowest, and skips the bytes in which
/// its keys cannot differ. Only CPUs run it: a GPU's thread has no room for the counts.
struct radix_segments_kernel {
  BERTH_SHARED static constexpr const char* name = "radix-sort segments";
  static constexpr bool by_row = false;
  matrix_view x;
  sorted_runs out, spare;  ///< alike, and with room for all that a run covers
  i64 rows;
  bool descending;

  BERTH_HOST_DEVICE grid extent() const { return {rows * out.count, 1, out.covered}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 segment, i64 /*column*/) const {
    const i64 row = segment / out.count;
    const i64 own = segment - row * out.count;
    const i64 size = out.size(own);
    const i64 first = own * out.covered;
    const i64 flip = descending ? -1 : 0;
    sort_entry* from = spare.start(row, own);
    sort_entry* to = out.start(row, own);
    i64 least = INT64_MAX;
    i64 most = INT64_MIN;
    for (i64 at = 0; at < size; at += Team::width) {
      const auto keys = load_keys(team, x.row(row) + (first + at), size - at);
      for (int lane = 0; lane < smaller<i64>(Team::width, size - at); ++lane) {
        const i64 key = keys[lane] ^ flip;
        from[at + lane] = {key, first + at + lane};
        least = smaller(least, key);
        most = larger(most, key);
      }
    }
    const auto above_least = [least](i64 key) {
      return static_cast<u64>(key) - static_cast<u64>(least);
    };
    for (int shift = 0; shift < 64 && above_least(most) >> shift != 0; shift += 8) {
      const auto digit = [&](const sort_entry& entry) {
        return above_least(entry.key) >> shift & 255;
      };
      u32 next[256] = {};
      for (i64 at = 0; at < size; ++at) ++next[digit(from[at])];
      u32 start = 0;
      for (u32& place : next) {
        start += place;
        place = start - place;
      }
      for (i64 at = 0; at < size; ++at) to[next[digit(from[at])]++] = from[at];
      sort_entry* sorted = to;
      to = from;
      from = sorted;
    }
    if (to == out.start(row, own))
      memcpy(to, from, static_cast<std::size_t>(size) * sizeof(sort_entry));
  }
};

/// Merges runs 2i and 2i + 1 of `in` into run i of `out`. A thread writes a pack of it.
struct merge_runs_kernel {
  BERTH_SHARED static constexpr const char* name = "merge runs";
  static constexpr bool by_row = false;
  static constexpr int host_width = 512;
  sorted_runs in, out;
  i64 rows;

  BERTH_HOST_DEVICE grid extent() const { return {rows * out.count, out.kept}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 pair, i64 first) const {
    const i64 row = pair / out.count;
    const i64 own = pair - row * out.count;
    const i64 last = smaller(first + Team::width, out.size(own));
    if (first >= last) return;
    const i64 left_size = in.size(2 * own);
    const i64 right_size = in.size(2 * own + 1);
    const sort_entry* left = in.start(row, 2 * own);
    const sort_entry* right = left + left_size;

    // How many of the entries before `first` come from the left run, which wins ties.
    i64 taken = larger<i64>(0, first - right_size);
    for (i64 most = smaller(first, left_size); taken < most;) {
      const i64 middle = (taken + most) / 2;
      if (left[middle].key <= right[first - 1 - middle].key)
        taken = middle + 1;
      else
        most = middle;
    }

    // Both cursors count from `left`. They move by arithmetic, as a branch here is a coin toss.
    sort_entry* to = out.start(row, own);
    const i64 end = left_size + right_size;
    i64 a = taken;
    i64 b = left_size + first - taken;
    i64 at = first;
    for (; at < last && a < left_size && b < end; ++at) {
      const i64 from_right = left[b].key < left[a].key;
      to[at] = left[a + ((b - a) & -from_right)];
      a += 1 - from_right;
      b += from_right;
    }
    for (i64 rest = a < left_size ? a : b; at < last; ++at) to[at] = left[rest++];
  }
};

}  // namespace berth::detail
