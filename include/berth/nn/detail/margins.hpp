// Matrices whose rows are followed by a margin: a few spare columns, where an adapter's narrow term
// is put so that one GEMM takes both.
#pragma once

#include <berth/detail/backend/array.hpp>

namespace berth::detail {

inline i64 stride_with_margin(i64 columns, i64 margin, const backend_tuning& tuning) {
  return margin == 0 ? columns : round_up(columns + margin, tuning.row_alignment);
}

/// An uninitialised [rows, columns], with `stride` elements from one row to the next.
inline array allocate_strided(device& place, dtype type, i64 rows, i64 columns, i64 stride) {
  return sliced(allocate(place, type, {rows, stride}), 1, 0, columns);
}

inline array allocate_with_margin(device& place, dtype type, i64 rows, i64 columns, i64 margin) {
  return allocate_strided(place, type, rows, columns,
                          stride_with_margin(columns, margin, place.tuning()));
}

// These two are for a matrix that is known to have such a margin.
inline array with_margin(const array& x, i64 margin) {
  return sliced(x, 1, 0, x.extents[1] + margin);
}
inline array margin_of(const array& x, i64 margin) { return sliced(x, 1, x.extents[1], margin); }

/// Whether the matrix `x`, and so many columns after each row, may be overwritten. The gaps between
/// its rows are spare if nothing else refers to its memory.
inline bool is_spare(const array& x, i64 margin) {
  const i64 end = x.offset + x.extents[0] * x.strides[0];
  return x.memory.use_count() == 1 && x.strides[1] == 1 && x.strides[0] >= x.extents[1] + margin &&
         static_cast<std::size_t>(end * size_of(x.type)) <= x.memory->bytes() &&
         !x.memory->borrowed();
}

}  // namespace berth::detail
