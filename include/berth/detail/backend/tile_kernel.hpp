// The interface of a tile kernel: a chain of small GEMMs, written once for both back ends.
//
// It is a kernel (see kernel.hpp) with `by_tiles`, whose call operator takes (team, task). The team
// works on tiles of at most 64 x 64. Its `sums` are float accumulators, which a GPU holds in
// registers. Its `operand`s are what a GEMM reads: on a GPU they lie in shared memory, rounded to
// the tensors' type. It offers
//
//   clear(sums, rows, columns)          zeros, which also sets the extents
//   load(sums, window), store(window, sums)
//   fetch(slot, window) -> operand      may be used after the next `sync`, and needs one before it
//   stage(slot, sums) -> operand        syncs; valid until the slot or the sums are written again
//   multiply<TransposeA, TransposeB>(sums, a, b)       sums += a b, to the depth of b
//   update(sums, f, others...)          each element becomes f(row, column, own, others'...)
//   add_row_sums(vector, f, sums...)    vector[row] += the sum of f(row, column, elements...)
//   add_column_sums(vector, f, sums...) likewise; both sync
//   invert(sums)                        from a strictly lower L to the inverse of I + L; syncs, and
//                                       overwrites all operands
//   vector(index), each_row(f)          64 floats that the team shares; f(row) for each of them
//   leader(), sync()
//
// There are two slots for `stage`. There are six for `fetch`, or five if both of those are in use.
// `f` may also get the zeros beyond the extents, and must then give 0.
#pragma once

#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

inline constexpr int tile_size = 64, tile_slots = 7, tile_vectors = 8;

/// A tile's place in a matrix.
struct tile_window {
  view first;
  i64 stride;
  int rows, columns;
};

template <class Kernel>
concept TileKernel = Kernel::by_tiles;

}  // namespace berth::detail
