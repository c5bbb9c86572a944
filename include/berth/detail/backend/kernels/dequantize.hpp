// The dequantizing kernel. The back ends have faster loops for the usual block sizes.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/codes.hpp>

namespace berth::detail {

/// The same rectangle of some matrices of a stack, written one below the other.
struct stack_window {
  const int* expert_in = nullptr;  ///< each slot's matrix, or -1 to skip it; null without a stack
  i64 slots = 1, top = 0, left = 0;
  grid size{};

  BERTH_HOST_DEVICE grid extent() const { return {slots * size.rows, size.columns}; }
  BERTH_HOST_DEVICE i64 expert_of(i64 slot) const {
    return expert_in == nullptr ? 0 : expert_in[slot];
  }
};

struct dequantize_kernel {
  BERTH_SHARED static constexpr const char* name = "dequantize";
  static constexpr bool by_row = false;
  coded_matrix from;
  i64 rows, columns;  ///< of a whole matrix
  stack_window window;
  matrix_view out;

  BERTH_HOST_DEVICE grid extent() const { return window.extent(); }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item, i64 column) const {
    const i64 expert = window.expert_of(item / window.size.rows);
    if (expert < 0) return;
    const i64 count = window.size.columns - column;
    team.store(out.row(item) + column, count,
               from.values<Team::width>(expert, columns, window.top + item % window.size.rows,
                                        window.left + column, count));
  }
};

}  // namespace berth::detail
