// A matrix product, as both back ends take it.
#pragma once

#include <berth/base/detail/view.hpp>

namespace berth::detail {

/// A row-major matrix, or the transpose of one.
struct gemm_operand {
  view data{};
  i64 stride = 0;
  i64 batch_stride = 0;
  bool transposed = false;
};

/// The part of `x` that starts at this element of this batch.
inline gemm_operand moved(gemm_operand x, i64 batch, i64 row, i64 column) {
  x.data = x.data + (batch * x.batch_stride +
                     (x.transposed ? column * x.stride + row : row * x.stride + column));
  return x;
}

/// c = alpha * a * b + beta * c, with a [m, k] and b [k, n], `batch` times. a and b have one type,
/// and c has that type or float. Sums are in float. No extent is 0, and c is not transposed.
struct gemm_call {
  gemm_operand a, b, c;
  i64 m = 0, n = 0, k = 0, batch = 1;
  float alpha = 1, beta = 0;
};

}  // namespace berth::detail
