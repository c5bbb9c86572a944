// Kernels that move or scale whole rows.
#pragma once

#include <berth/detail/backend/fault.hpp>
#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

/// to[row] = from[index[row]], or zeros where the index is not a row of `from`.
struct gather_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "gather rows";
  static constexpr bool by_row = false;
  matrix_view from, to;
  view index;
  i64 available;
  grid size;

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row, i64 column) const {
    const i64 source = index.index(row);
    const i64 count = size.columns - column;
    const bool there = source >= 0 && source < available;
    team.store(to.row(row) + column, count,
               team.load(from.row(there ? source : 0) + column, there ? count : 0));
  }
};

/// to[index[row]] += from[row], where the index is a row of `to`. Indices may repeat: each team
/// owns the rows of one residue modulo `teams` and adds in order, so there are no atomics and
/// results are deterministic.
struct scatter_add_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "scatter-add rows";
  static constexpr bool by_row = true;
  matrix_view from, to;
  view index;
  i64 available, rows, columns;
  i64 teams;  ///< a power of two, or 0 if no index repeats

  BERTH_HOST_DEVICE grid extent() const {
    return teams == 0 ? grid{rows, columns} : grid{teams, columns, divide_up(rows, teams)};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 mine) const {
    for (i64 row = teams == 0 ? mine : 0; row < (teams == 0 ? mine + 1 : rows); ++row) {
      const i64 target = index.index(row);
      if (target < 0 || target >= available || (teams != 0 && (target & (teams - 1)) != mine))
        continue;
      for (i64 at = team.first(); at < columns; at += team.step()) {
        const view sum = to.row(target) + at;
        team.store(sum, columns - at,
                   each(add_values{}, team.load(sum, columns - at),
                        team.load(from.row(row) + at, columns - at)));
      }
    }
  }
};

/// Reports the first index that is not a row of the table.
struct check_indices_kernel {
  BERTH_SHARED static constexpr const char* name = "check indices";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  const char* operation;
  view index;
  i64 count, available;
  fault* faults;
  problem what = problem::id_outside;
  const i64* suspects = nullptr;  ///< if given, the `count` places to look at, in ascending order

  BERTH_HOST_DEVICE grid extent() const { return {1, count}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    const auto place = [this](i64 at) { return suspects != nullptr ? suspects[at] : at; };
    i64 bad = count;
    for (i64 at = team.first() / Team::width; at < count; at += team.step() / Team::width) {
      const i64 value = index.index(place(at));
      if (value < 0 || value >= available) bad = smaller(bad, at);
    }
    bad = team.reduce(bad, smaller_value{});
    if (team.leader() && bad < count)
      faults->raise(operation, what, index.index(place(bad)), place(bad), available);
  }
};

/// Multiplies each row by its factor, in place. A factor of 1 costs no pass over the row.
struct scale_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "scale rows";
  static constexpr bool by_row = true;
  view data;
  i64 elements, columns;  ///< the last row may be short
  const float* factors;
  i64 factor_stride;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(elements, columns), columns}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const float factor = factors[row * factor_stride];
    if (factor == 1) return;
    const i64 count = smaller(columns, elements - row * columns);
    for (i64 at = team.first(); at < count; at += team.step()) {
      const view part = data + (row * columns + at);
      // A gradient of 0, as an ignored token has, stays 0 under any factor.
      team.store(part, count - at,
                 each([factor](float x) { return pick(x == 0, x, x * factor); },
                      team.load(part, count - at)));
    }
  }
};

}  // namespace berth::detail
