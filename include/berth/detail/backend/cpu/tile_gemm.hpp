// A GEMM microkernel for operands already laid out in a thread's cache. It does no packing, so it
// runs near peak at sizes where a library's setup would dominate.
#pragma once

#include <berth/detail/backend/cpu/simd.hpp>

#ifndef __CUDA_ARCH__
namespace berth::detail {

/// c = a b, or c += a b. Both operands are matrices of 32-bit words, each a float or a pair of bf16
/// that are neighbours along the depth. Strides and `depth` count words.
struct tile_gemm {
  const void* a;
  i64 a_row_stride, a_depth_stride;
  const void* b;  ///< [depth, columns]
  i64 b_stride;
  float* c;
  i64 c_stride;
  i64 rows, columns, depth;  ///< `columns` is a multiple of 16
  bool accumulate;

  template <cpu_isa Isa, class T>
  BERTH_SIMD void run() const {
    constexpr int lanes = simd<Isa>::lanes, vectors = simd<Isa>::registers / 8;
    i64 column = 0;
    for (; column + i64{vectors} * lanes <= columns; column += i64{vectors} * lanes)
      run_columns<Isa, T, 4, vectors>(column);
    if constexpr (vectors * lanes > 16) {
      for (; column < columns; column += lanes) run_columns<Isa, T, 8, 1>(column);
    }
  }

  template <cpu_isa Isa, class T, int Rows, int Vectors>
  BERTH_SIMD void run_columns(i64 column) const {
    using words = simd<Isa>::words;
    constexpr i64 lanes = simd<Isa>::lanes;
    const tile_gemm own = *this;  // a local copy cannot alias c
    for (i64 first = 0; first < own.rows; first += Rows) {
      // A partial block repeats the last row, and stores nothing for the repeats.
      const u32* left[Rows];
      float* to[Rows];
      typename simd<Isa>::floats sums[Rows][Vectors];
      BERTH_UNROLL_ALWAYS
      for (int r = 0; r < Rows; ++r) {
        const i64 row = smaller(first + r, own.rows - 1);
        left[r] = static_cast<const u32*>(own.a) + row * own.a_row_stride;
        to[r] = own.c + row * own.c_stride + column;
        BERTH_UNROLL_ALWAYS
        for (int v = 0; v < Vectors; ++v) {
          typename simd<Isa>::floats start{};
          if (own.accumulate) load_vector(start, to[r] + v * lanes);
          sums[r][v] = start;
        }
      }
      const u32* right = static_cast<const u32*>(own.b) + column;
      for (i64 step = 0; step < own.depth; ++step) {
        words across[Vectors];
        BERTH_UNROLL_ALWAYS
        for (int v = 0; v < Vectors; ++v)
          load_vector(across[v], right + step * own.b_stride + v * lanes);
        BERTH_UNROLL_ALWAYS
        for (int r = 0; r < Rows; ++r) {
          u32 word = 0;
          std::memcpy(&word, left[r] + step * own.a_depth_stride, sizeof word);
          words repeated;
          broadcast(repeated, word);
          BERTH_UNROLL_ALWAYS
          for (int v = 0; v < Vectors; ++v) add_products<T>(sums[r][v], repeated, across[v]);
        }
      }
      BERTH_UNROLL_ALWAYS
      for (int r = 0; r < Rows; ++r) {
        if (first + r >= own.rows) break;
        BERTH_UNROLL_ALWAYS
        for (int v = 0; v < Vectors; ++v) store_vector(to[r] + v * lanes, sums[r][v]);
      }
    }
  }
};

/// One copy of the loops for each instruction set and type, however many callers there are.
template <class T>
[[gnu::noinline]] void multiply_tile(const tile_gemm& job) {
  with_host_isa<cpu_isa::avx512, isa_for<T>>([&](auto isa) { job.run<isa(), T>(); });
}

}  // namespace berth::detail
#endif
