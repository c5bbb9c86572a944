// The kernel interface.
//
// A kernel is a plain struct of views and numbers, written once for both back ends. It has no
// base class, so that GCC lets a launch name its fields without a warning. Its members are
//
//   name         a `BERTH_SHARED` constant, for profilers; its address is the kernel's key
//   by_row       false: the call operator takes (team, row, column), once for each pack
//                true: it takes (team, row), and the team's threads share that row
//   extent()     the rows and columns
//   host_width   optional: the elements in a CPU thread's pack
//   max_threads  optional: the most threads in a CUDA block
//
// A team is one CPU thread, or one CUDA thread block. It offers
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

/// Passes matrices to the callback of `list_operands`.
template <class F, class... Rows>
BERTH_HOST_DEVICE void list_rows(F f, Rows&... rows) {
  (f(rows.first, rows.stride), ...);
}

/// Calls `f` with this thread's share of the numbers from `first` up to `end`.
template <class Team, class F>
BERTH_HOST_DEVICE void each_number(const Team& team, i64 first, i64 end, F f) {
  for (i64 at = first + team.first() / Team::width; at < end; at += team.step() / Team::width)
    f(at);
}

inline constexpr int default_host_width = 64;

/// The `max_threads` of a kernel with a single row, which one large team reduces in a fixed order.
inline constexpr int summary_threads = 1024;

template <class Kernel>
inline constexpr int host_width_of = default_host_width;
template <class Kernel>
  requires requires { Kernel::host_width; }
inline constexpr int host_width_of<Kernel> = Kernel::host_width;

template <class Kernel>
inline constexpr int max_threads_of = 256;
template <class Kernel>
  requires requires { Kernel::max_threads; }
inline constexpr int max_threads_of<Kernel> = Kernel::max_threads;

}  // namespace berth::detail
