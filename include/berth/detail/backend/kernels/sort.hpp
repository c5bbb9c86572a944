// The kernels of sort and top-k. One of two kernels turns rows into entries, which are then sorted.
#pragma once

#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

struct alignas(16) sort_entry {
  i64 key;       ///< ascends in the wanted order
  int position;  ///< in the row
  int row;
};

/// An integer that orders as `x` does. The two zeros are equal, and every NaN is the largest.
BERTH_HOST_DEVICE inline i64 sort_key(float x) {
  const auto bits = same_bits<std::int32_t>(x);
  const std::int32_t size = bits & 0x7FFFFFFF;
  return pick(size > 0x7F800000, 0x7FFFFFFF, pick(bits < 0, -size, size));
}

/// The rows to sort.
struct sort_input {
  matrix_view x;
  grid size;
  i64 flip;  ///< xored into each key: -1 for descending order, else 0

  template <class Team>
  BERTH_HOST_DEVICE pack<i64, Team::width> keys(const Team& team, i64 row, i64 at, i64 end) const {
    const view from = x.row(row) + at;
    if (!is_floating(from.type)) return team.template load<i64>(from, end - at);
    return each([](float value) { return sort_key(value); }, team.load(from, end - at));
  }
};

/// Writes an entry for each element.
struct sort_keys_kernel {
  BERTH_SHARED static constexpr const char* name = "sort keys";
  static constexpr bool by_row = false;
  sort_input in;
  sort_entry* out;

  BERTH_HOST_DEVICE grid extent() const { return in.size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 at) const {
    const i64 length = in.size.columns;
    const auto keys = in.keys(team, row, at, length);
    sort_entry* to = out + (row * length + at);
    BERTH_UNROLL
    for (int lane = 0; lane < Team::width; ++lane) {
      if (at + lane < length)
        to[lane] = {keys[lane] ^ in.flip, static_cast<int>(at + lane), static_cast<int>(row)};
    }
  }
};

/// Writes the sorted entries of the best `k` elements of each segment. A thread finds them by
/// insertion, so most elements cost one comparison. CUB 3.0 has no top-k.
struct segment_top_k_kernel {
  BERTH_SHARED static constexpr const char* name = "segment top-k";
  static constexpr bool by_row = false;
  static constexpr int host_width = 16;
  sort_input in;
  i64 segment, k;             ///< k <= segment
  sort_entry* out = nullptr;  ///< [rows, entries_per_row()]

  BERTH_HOST_DEVICE i64 segments() const { return divide_up(in.size.columns, segment); }
  BERTH_HOST_DEVICE i64 entries_per_row() const {
    return in.size.columns / segment * k + smaller(k, in.size.columns % segment);
  }
  BERTH_HOST_DEVICE grid extent() const {
    return {in.size.rows * segments(), 1, smaller(segment, in.size.columns)};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 /*column*/) const {
    const i64 row = item / segments(), own = item - row * segments();
    const i64 end = smaller(in.size.columns, (own + 1) * segment);
    sort_entry* best = out + (row * entries_per_row() + own * k);
    i64 size = 0, worst = 0;
    for (i64 at = own * segment; at < end; at += Team::width) {
      const auto keys = in.keys(team, row, at, end);
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane) {
        const i64 key = keys[lane] ^ in.flip;
        if ((size == k && key >= worst) || at + lane >= end) continue;
        size = smaller(size + 1, k);
        i64 slot = size - 1;
        BERTH_NO_UNROLL
        for (; slot > 0 && key < best[slot - 1].key; --slot) best[slot] = best[slot - 1];
        best[slot] = {key, static_cast<int>(at + lane), static_cast<int>(row)};
        worst = best[size - 1].key;
      }
    }
  }
};

/// A stable sort of each row of `entries` by key, in place: see cpu/sort.hpp and
/// cuda/sort_scan.cuh.
struct sort_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "sort rows";
  static constexpr bool by_row = true;
  sort_entry* entries;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }
};

}  // namespace berth::detail
