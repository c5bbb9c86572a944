// GEMM on a CPU device: single-threaded library calls, tiled over the device's threads.
#pragma once

#include <berth/detail/backend/backend.hpp>
#include <berth/detail/backend/cpu/convert.hpp>
#include <berth/detail/backend/cpu/thread_pool.hpp>
#include <berth/detail/backend/gemm.hpp>

#include <algorithm>
#include <numeric>
#include <vector>

namespace berth::detail {

// Declared here because cblas.h has no standard place, and a program without CPU devices should
// not need it. The symbol names keep these apart from the declarations in that header.
void blas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                const float* a, int a_stride, const float* b, int b_stride, float beta, float* c,
                int c_stride) __asm__("cblas_sgemm") BERTH_SHARED;
void blas_set_threads(int threads) __asm__("openblas_set_num_threads") BERTH_SHARED
    __attribute__((weak));

class host_gemm {
 public:
  /// OpenBLAS has one thread count for the process, so it cannot give each device its share.
  explicit host_gemm(const backend& record) : record_(&record), sgemm_(&blas_sgemm) {
    if (&blas_set_threads != nullptr) blas_set_threads(1);
  }

  void operator()(const gemm_call& call, thread_pool& workers, int threads) {
    if (call.addresses != nullptr) return run_grouped(call, workers, threads);
    const double work =
        static_cast<double>(call.m * call.n) * static_cast<double>(call.k * call.batch);
    if (work < 1e6) threads = 1;

    const i64 most = call.a.data.type == dtype::f32 ? larger(call.m, call.n) : panel;
    i64 down = divide_up(call.m, most), across = divide_up(call.n, most);
    if (across > threads) across = round_up(across, threads);
    i64 tile_m = 0, tile_n = 0;
    const auto tiles = [&] { return divide_up(call.m, tile_m) * divide_up(call.n, tile_n); };
    // Every tile packs its operands anew, so cut no finer than keeps all threads equally busy.
    while (true) {
      tile_m = round_up(divide_up(call.m, down), 16);
      tile_n = round_up(divide_up(call.n, across), 16);
      const i64 parts = tiles() * call.batch;
      if (parts * 10 >= round_up(parts, threads) * 9 || larger(tile_m, tile_n) <= 32) break;
      ++(tile_m >= tile_n ? down : across);
    }

    const i64 each_batch = tiles();
    across = divide_up(call.n, tile_n);
    workers.run(threads, each_batch * call.batch, [&](i64 part, int /*worker*/) {
      const i64 batch = part / each_batch;
      const i64 row = part % each_batch / across * tile_m;
      const i64 column = part % across * tile_n;
      multiply(tile_of(call, batch, row, column, tile_m, tile_n));
    });
  }

 private:
  /// The largest side of a 16-bit tile, which needs a float accumulator.
  static constexpr i64 panel = 1024;
  /// The K of one pass: with operands converted to float, and with those that a library takes.
  static constexpr i64 widened_depth = 384, library_depth = 4096;

  static gemm_call tile_of(const gemm_call& call, i64 batch, i64 row, i64 column, i64 rows,
                           i64 columns) {
    gemm_call tile = call;
    tile.a = moved(call.a, batch, row, 0);
    tile.b = moved(call.b, batch, 0, column);
    tile.c = moved(call.c, batch, row, column);
    tile.m = smaller(rows, call.m - row);
    tile.n = smaller(columns, call.n - column);
    return tile;
  }

  /// Grouped GEMM. Each thread takes whole GEMMs, but a large one is tiled over all threads.
  void run_grouped(const gemm_call& call, thread_pool& workers, int threads) {
    const i64 total = std::accumulate(call.sizes, call.sizes + call.batch, i64{0});
    std::vector<gemm_call> small;
    for (i64 i = 0; i < call.batch; ++i) {
      gemm_call one{call.a, call.b, call.c, call.m, call.n, call.k, 1, call.alpha, call.beta};
      one.a.data.data = call.addresses[i];
      one.b.data.data = call.addresses[call.batch + i];
      one.c.data.data = call.addresses[2 * call.batch + i];
      (call.sizes_are_depths ? one.k : one.m) = call.sizes[i];
      if (call.sizes[i] * 4 * threads > total)
        (*this)(one, workers, threads);
      else if (one.m > 0)
        small.push_back(one);
    }
    workers.run(threads, std::ssize(small), [&](i64 part, int /*worker*/) {
      run_alone(small[static_cast<std::size_t>(part)]);
    });
  }

  void run_alone(const gemm_call& call) const {
    if (call.k == 0) {
      for (i64 row = 0; row < call.m && call.beta == 0; ++row)
        std::fill_n(call.c.data.as<float>() + row * call.c.stride, call.n, 0.0F);
      return;
    }
    if (call.a.data.type == dtype::f32) return multiply(call);
    for (i64 row = 0; row < call.m; row += panel) {
      for (i64 column = 0; column < call.n; column += panel)
        multiply(tile_of(call, 0, row, column, panel, panel));
    }
  }

  /// A float copy of a [rows, columns] operand, in the same orientation.
  static gemm_operand widened(const gemm_operand& x, i64 rows, i64 columns, float* to) {
    if (x.transposed) std::swap(rows, columns);
    for (i64 row = 0; row < rows; ++row)
      read_elements(to + row * columns, x.data + row * x.stride, columns, 1);
    return {{to, dtype::f32}, columns, 0, x.transposed};
  }

  bool library_takes(const gemm_call& call) const {
    return record_->multiply_tile != nullptr && record_->multiply_tile(call);
  }

  /// One tile, on this thread.
  void multiply(const gemm_call& call) const {
    const bool narrow_type = call.a.data.type != dtype::f32;
    if ((!narrow_type || call.k <= 2 * library_depth) && library_takes(call)) return;
    if (narrow_type) return multiply_in_passes(call);
    constexpr int row_major = 101;
    const auto orientation = [](const gemm_operand& x) { return x.transposed ? 112 : 111; };
    const auto narrow = [](i64 value) { return static_cast<int>(value); };
    sgemm_(row_major, orientation(call.a), orientation(call.b), narrow(call.m), narrow(call.n),
           narrow(call.k), call.alpha, call.a.data.as<float>(), narrow(call.a.stride),
           call.b.data.as<float>(), narrow(call.b.stride), call.beta, call.c.data.as<float>(),
           narrow(call.c.stride));
  }

  /// Multiplies 16-bit operands in slices of K that stay in the cache. They are converted to float
  /// unless a library takes them, and the result is rounded once.
  void multiply_in_passes(const gemm_call& call) const {
    auto* sums = reinterpret_cast<float*>(
        thread_scratch<host_gemm>(i64{sizeof(float)} * panel * (panel + 2 * widened_depth)));
    float *wide_a = sums + panel * panel, *wide_b = wide_a + panel * widened_depth;
    const bool rounds = call.c.data.type != dtype::f32;
    gemm_call part = call;
    if (rounds) part.c = widened(call.c, call.beta == 0 ? 0 : call.m, call.n, sums);
    for (i64 k = 0; k < call.k; k += part.k, part.beta = 1) {
      part.a = moved(call.a, 0, 0, k);
      part.b = moved(call.b, 0, k, 0);
      part.k = smaller(library_depth, call.k - k);
      if (library_takes(part)) continue;
      part.k = smaller(widened_depth, part.k);
      part.a = widened(part.a, call.m, part.k, wide_a);
      part.b = widened(part.b, part.k, call.n, wide_b);
      multiply(part);
    }
    for (i64 row = 0; rounds && row < call.m; ++row) {
      write_elements(call.c.data + row * call.c.stride, sums + row * call.n, call.n, 1);
    }
  }

  const backend* record_;
  // Only the constructor names the symbol, so a program that opens no CPU device links no BLAS.
  decltype(&blas_sgemm) sgemm_;
};

}  // namespace berth::detail
