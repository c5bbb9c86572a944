// GEMM on arrays.
#pragma once

#include <berth/detail/backend/map.hpp>

#include <limits>

namespace berth::detail {

/// Queues `call` on the compute queue. Throws if an operand is on another device.
inline void launch_gemm(device& target, const gemm_call& call) {
  target.check_operands("GEMM");
  target.gemm(call);
  lineage::current().launched();
}

/// The BLAS layout of the last two axes of `x`, if they have one.
inline std::optional<gemm_operand> blas_layout(const array& x) {
  const i64 batch_stride = x.rank() == 3 ? x.strides[0] : 0;
  for (const bool flipped : {false, true}) {
    const int rows = flipped ? -1 : -2;
    const int columns = flipped ? -2 : -1;
    const i64 stride = x.extents[rows] == 1 ? x.extents[columns] : x.strides[rows];
    if ((x.extents[columns] == 1 || x.strides[columns] == 1) && stride >= x.extents[columns] &&
        stride <= std::numeric_limits<int>::max()) {
      return gemm_operand{
          .data = {}, .stride = stride, .batch_stride = batch_stride, .transposed = flipped};
    }
  }
  return std::nullopt;
}

/// c = alpha * a * b + beta * c for [m, k] and [k, n], or with one leading batch axis on all three.
/// a and b have one type. Layouts and result types that BLAS does not take cost a copy.
[[gnu::noinline]] inline void multiply_into(const array& c, const array& a, const array& b,
                                            float alpha = 1, float beta = 0) {
  if (c.elements() == 0) return;
  if (a.extents[-1] == 0)
    return beta == 0 ? map_into(c, formula::copy, 0.0F) : map_into(c, formula::multiply, c, beta);
  for (const i64 extent : {c.extents[0], c.extents[-2], c.extents[-1], a.extents[-1]}) {
    require(extent <= std::numeric_limits<int>::max(), "matmul: BLAS takes no extent as large as ",
            extent);
  }
  const auto left = blas_layout(a);
  const auto right = blas_layout(b);
  const auto result = blas_layout(c);
  if (!left) return multiply_into(c, copied(a, a.type), b, alpha, beta);
  if (!right) return multiply_into(c, a, copied(b, b.type), alpha, beta);
  if (!result || (c.type != a.type && c.type != dtype::f32)) {
    const array wide =
        beta == 0 ? allocate(c.place(), dtype::f32, c.extents) : copied(c, dtype::f32);
    multiply_into(wide, a, b, alpha, beta);
    return assign(c, wide);
  }
  if (result->transposed)
    return multiply_into(transposed(c), transposed(b), transposed(a), alpha, beta);

  gemm_call call{*left,
                 *right,
                 *result,
                 c.extents[-2],
                 c.extents[-1],
                 a.extents[-1],
                 c.rank() == 3 ? c.extents[0] : 1,
                 alpha,
                 beta};
  call.a.data = a.read();
  call.b.data = b.read();
  call.c.data = c.write();
  launch_gemm(c.place(), call);
}

inline array multiply(const array& a, const array& b, float alpha = 1) {
  array c = allocate(a.place(), a.type, appended(leading(a.extents), {b.extents[-1]}));
  multiply_into(c, a, b, alpha);
  return c;
}

}  // namespace berth::detail
