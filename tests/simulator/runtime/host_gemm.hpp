// The arithmetic of every simulated GEMM: CBLAS in double.
#pragma once

#include <vector>

namespace simulator {

// cblas.h has no standard place.
void blas_dgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, double alpha,
                const double* a, int a_stride, const double* b, int b_stride, double beta,
                double* c, int c_stride) __asm__("cblas_dgemm");
[[gnu::weak]] void blas_threads(int threads) __asm__("openblas_set_num_threads");

/// Dense and column-major, or the transpose of that.
struct host_matrix {
  std::vector<double> values;
  int rows = 0, columns = 0;
  bool transposed = false;

  int leading() const { return transposed ? columns : rows; }
};

/// sums += a b, where `sums` is dense and column-major.
inline void add_product(std::vector<double>& sums, const host_matrix& a, const host_matrix& b) {
  // Tests run side by side, and a CUDA thread's stack is too small for OpenBLAS's threaded path.
  if (&blas_threads != nullptr) blas_threads(1);
  constexpr int column_major = 102;
  const auto form = [](const host_matrix& x) { return x.transposed ? 112 : 111; };
  blas_dgemm(column_major, form(a), form(b), a.rows, b.columns, a.columns, 1, a.values.data(),
             a.leading(), b.values.data(), b.leading(), 1, sums.data(), a.rows);
}

}  // namespace simulator
