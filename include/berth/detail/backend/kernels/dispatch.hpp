// MoE dispatch and combine. A choice is one (token, expert) pair, and gets one row. No kernel uses
// atomics, so results are deterministic.
#pragma once

#include <berth/detail/backend/kernels/routing.hpp>

namespace berth::detail {

/// The layout of dispatched rows. Each expert's rows are adjacent, in token order, and start at a
/// multiple of `block`. The experts that have rows get consecutive slots. -1 means none.
struct dispatch_table {
  i64 experts, block;
  int* row_of;     ///< by choice
  int* choice_in;  ///< by row
  int* token_in;   ///< by row
  int* first_row;  ///< [experts + 1]
  int* slot_of;    ///< by expert
  int* expert_in;  ///< by slot
};

/// A counting sort by expert. A thread scans one run of choices for one expert: the first launch
/// counts them, and the second places them.
struct dispatch_kernel {
  BERTH_SHARED static constexpr const char* name = "dispatch";
  static constexpr bool by_row = false;
  static constexpr int host_width = 1;
  static constexpr i64 run = 256;
  dispatch_table table;
  const int* chosen;
  i64 choices, active, first_expert;
  int* counts;  ///< when placing, the sums over earlier runs
  bool places;

  BERTH_HOST_DEVICE grid extent() const {
    return {divide_up(choices, run) * table.experts, 1, run};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 item, i64 /*column*/) const {
    const i64 expert = item % table.experts, first = item / table.experts * run;
    int row = places ? table.first_row[expert] + counts[item] : 0;
    for (i64 choice = first; choice < smaller(choices, first + run); ++choice) {
      if (chosen[choice] != first_expert + expert) continue;
      if (places) {
        table.row_of[choice] = row;
        table.choice_in[row] = static_cast<int>(choice);
        table.token_in[row] = static_cast<int>(choice / active);
      }
      ++row;
    }
    if (!places) counts[item] = row;
  }
};

/// Turns the runs' counts into each expert's first row and slot.
struct dispatch_offsets_kernel {
  BERTH_SHARED static constexpr const char* name = "dispatch offsets";
  static constexpr bool by_row = true;
  dispatch_table table;
  int* counts;
  i64 runs;

  BERTH_HOST_DEVICE grid extent() const { return {1, 8 * table.experts}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 /*row*/) const {
    each_number(team, 0, table.experts, [&](i64 expert) {
      int before = 0;
      for (i64 at = expert; at < runs * table.experts; at += table.experts) {
        const int own = counts[at];
        counts[at] = before;
        before += own;
      }
      table.first_row[expert + 1] = static_cast<int>(round_up(before, table.block));
    });
    team.reduce(0, add_values{});  // a barrier
    if (!team.leader()) return;
    table.first_row[0] = 0;
    for (int expert = 0, slot = 0; expert < table.experts; ++expert) {
      if (table.first_row[expert + 1] > 0) {
        table.slot_of[expert] = slot;
        table.expert_in[slot++] = expert;
      }
      table.first_row[expert + 1] += table.first_row[expert];
    }
  }
};

/// y[token] = added[token] + the sum of its rows, in the order of its choices.
struct combine_kernel {
  BERTH_SHARED static constexpr const char* name = "combine";
  static constexpr bool by_row = false;
  matrix_view rows, added, y;  ///< `added` is optional
  const int* row_of;
  grid size;  ///< its depth is the choices per token

  BERTH_HOST_DEVICE grid extent() const { return size; }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, rows, added, y);
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 token, i64 column) const {
    const i64 rest = size.columns - column;
    auto sum = generate<Team::width>([](int) { return 0.0F; });
    for (i64 choice = token * size.depth; choice < (token + 1) * size.depth; ++choice) {
      if (const i64 row = row_of[choice]; row >= 0)
        sum = each(add_values{}, sum, team.load(rows.row(row) + column, rest));
    }
    if (added) sum = each(add_values{}, sum, team.load(added.row(token) + column, rest));
    team.store(y.row(token) + column, rest, sum);
  }
};

}  // namespace berth::detail
