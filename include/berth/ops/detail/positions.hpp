// Sort, gather and scatter-add on arrays.
#pragma once

#include <berth/detail/backend/cpu/sort.hpp>
#include <berth/detail/backend/kernels/index.hpp>
#include <berth/detail/backend/kernels/rows.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>

namespace berth::detail {

/// The first `wanted` of each sorted row of `x` [rows, length], as `sort_entry`s in an int32 array
/// [rows, wanted, 4]. `wanted` is from 1 to the length.
BERTH_LAZY inline array sorted_entries(const array& x, i64 wanted, bool descending) {
  device& place = x.place();
  const i64 rows = x.extents[0], length = x.extents[1];
  require(larger(rows, length) <= INT32_MAX, "sort: ", rows, " rows of ", length,
          " elements are too many; each of the two must be below 2^31");
  const sort_tuning& tuning = place.tuning().sort;
  const bool selective =
      length <= 16 || (wanted <= tuning.max_k && wanted * tuning.min_ratio <= length);
  segment_top_k_kernel best{
      {x.read_rows(), {rows, length}, descending ? -1 : 0}, tuning.segment, wanted};
  const i64 count = selective ? best.entries_per_row() : length;
  const array entries = allocate(place, dtype::i32, {rows, count, 4});
  best.out = entries.write().as<sort_entry>();
  if (selective)
    launch(place, best);
  else
    launch(place, sort_keys_kernel{best.in, best.out});
  if (!selective || best.segments() > 1)
    launch(place, sort_rows_kernel{entries.write().as<sort_entry>(), {rows, count}});
  return sliced(entries, 1, 0, wanted);
}

/// Makes the next wait throw if the dense `index` has a value outside [0, available).
BERTH_LAZY inline void check_positions(const char* operation, const array& index, i64 available) {
  device& place = index.place();
  const i64 count = index.elements();
  if (count == 0) return;
  check_indices_kernel check{.operation = operation,
                             .index = index.read(),
                             .count = count,
                             .available = available,
                             .faults = place.faults()};
  check.what = problem::index_outside;
  array suspects;
  if (count > find_suspects_kernel::span) {
    check.count = divide_up(count, find_suspects_kernel::span);
    suspects = allocate(place, dtype::i64, {check.count});
    launch(place, find_suspects_kernel{.index = index.read(),
                                       .count = count,
                                       .available = available,
                                       .suspects = suspects.write().as<i64>()});
    check.suspects = suspects.read().as<i64>();
  }
  launch(place, check);
}

// For `take_at` and `add_at`, `index` is dense. It is one list for all slices along `axis`, or else
// has the shape of the output or of `source`.

/// The elements of `x` at `index` along `axis`.
BERTH_LAZY inline array take_at(const array& x, int axis, const array& index) {
  const bool shared = index.rank() == 1;
  shape extents = x.extents;
  const i64 count = extents[axis] = index.extents[shared ? 0 : axis];
  if (x.elements() == 0) return filled(x.place(), x.type, extents, 0);
  array out = allocate(x.place(), x.type, extents);
  const array from = reshaped(x, around(x.extents, axis));
  const i64 inner = from.extents[2];
  // The kernel's packs lie along the last axis that has more than one element.
  const bool along = inner == 1;
  const walk_strides in_index =
      along ? walk_strides{shared ? 0 : count, 0, 1}
            : (shared ? walk_strides{0, 1, 0} : walk_strides{count * inner, inner, 1});
  launch(x.place(), gather_kernel{.x = from.read(),
                                  .index = index.read(),
                                  .out = out.write(),
                                  .in_x = {from.strides[0], 0, along ? 0 : from.strides[2]},
                                  .in_index = in_index,
                                  .step = from.strides[1],
                                  .available = from.extents[1],
                                  .blocks = from.extents[0],
                                  .rows = along ? 1 : count,
                                  .columns = along ? count : inner});
  return out;
}

/// Adds `source` to the dense `to` at `index` along `axis`. Each sum is rounded once. With
/// `replaces`, it overwrites instead.
BERTH_LAZY inline void add_at(const array& to, int axis, const array& index, const array& source,
                              bool replaces = false) {
  if (to.elements() == 0 || source.elements() == 0) return;
  device& place = to.place();
  const bool shared = index.rank() == 1;
  const shape sizes = around(source.extents, axis);
  const i64 count = sizes[1];
  const auto plan_for = [&](const array& sums, const array& terms) {
    return scatter_plan{.to = sums.write(),
                        .from = terms.read(),
                        .outer = sizes[0],
                        .length = to.extents[axis],
                        .count = count,
                        .inner = sizes[2],
                        .shared = shared,
                        .replaces = replaces};
  };
  // Sorting the indices pays if each moves a long row, or if one GPU thread would loop over a long
  // axis.
  const i64 sort_from = place.tuning().scatter.sort_from;
  if ((shared && sizes[2] >= 64) || (sort_from > 0 && count >= sort_from)) {
    const array lines =
        shared ? reshaped(index, {1, count}) : as_rows(transposed(reshaped(index, sizes)));
    const array sorted = sorted_entries(lines, count, /*descending=*/false);
    const array terms = as_dense(source);
    launch(place, scatter_sorted_kernel{.plan = plan_for(to, terms),
                                        .sorted = sorted.read().as<sort_entry>()});
    return;
  }
  const dtype wide = summed_in(to.type);
  const array sums = as_type(to, wide);
  const array terms = as_dense(source, wide);
  launch(place, scatter_in_order_kernel{.plan = plan_for(sums, terms), .index = index.read()});
  if (to.type != wide) assign(to, sums);
}

}  // namespace berth::detail
