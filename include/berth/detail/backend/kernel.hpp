// What a kernel is.
//
// A kernel is a plain struct of views and numbers, written once for both back ends. It has a
// `BERTH_SHARED` `name` of its own, an `extent()` of rows and columns, and a call operator that
// takes a team: one CPU thread, or one CUDA thread block. A team offers
//
//   width                                       elements in a pack
//   load<V>(view, count, fill = 0, stride = 1)  a pack; lanes from `count` on hold `fill`
//   element<V>(view)                            a single value
//   store(view, count, pack, stride = 1)        the first `count` lanes
//   first(), step()                             the columns of this thread's packs in a row
//   reduce(value, combine), leader()            across the threads that share a row
//
// `count` may exceed the width.
//
// A view's element type is a run-time value, and each access tests it. Where that would make a GPU
// kernel bound by instructions, the kernel has a member `list_operands(f)`. It calls
// `f(view&, distances)` for every view that may have the tensors' own type, where `distances` is
// the bitwise or of the strides by which the kernel moves in it. When all of them are whole,
// aligned packs of one 16-bit type, the same call operator runs in a loop compiled for that type.
#pragma once

#include <berth/base/detail/view.hpp>
#include <berth/detail/math/pack.hpp>

namespace berth::detail {

struct grid {
  i64 rows = 0;
  i64 columns = 0;
  /// Elements that the kernel visits for each of the grid's. It guides the split among CPU threads.
  i64 depth = 1;
};

/// For a kernel's `list_operands`.
template <class F, class... Rows>
BERTH_HOST_DEVICE void list_rows(F f, Rows&... rows) {
  (f(rows.first, rows.stride), ...);
}

/// The call operator takes `(team, row, column)`, once for each pack.
struct pack_kernel {
  static constexpr bool by_row = false;
  static constexpr int host_width = 64;
  static constexpr int max_threads = 256;
};

/// The call operator takes `(team, row)`, and the team's threads share that row.
struct row_kernel {
  static constexpr bool by_row = true;
  static constexpr int host_width = 64;
  static constexpr int max_threads = 256;
};

/// A row kernel with a single row, which one large team reduces in a fixed order.
struct summary_kernel : row_kernel {
  static constexpr int max_threads = 1024;
};

}  // namespace berth::detail
