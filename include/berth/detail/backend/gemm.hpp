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

  /// If set, the operands of each product start at addresses that a kernel has written: all a's,
  /// all b's, and then all c's. Each is a multiple of 16 if k is one of 8, and of 4 if k is even.
  void* const* addresses = nullptr;
  /// With `addresses`, for a back end whose experts need no padding: each product's own m, or k,
  /// which may be 0. The call's then only estimates their sum. With its own k, c is float.
  const i64* sizes = nullptr;
  bool sizes_are_depths = false;

  /// From one list of `addresses` to the next. Without `sizes` each starts at a multiple of 16
  /// bytes, or cuBLAS may refuse the call.
  static i64 list_stride(i64 batch, bool has_sizes) {
    return has_sizes ? batch : round_up(batch, 2);
  }

  double multiply_adds() const {
    return static_cast<double>((sizes != nullptr ? 1 : batch) * m) * static_cast<double>(n * k);
  }
};

}  // namespace berth::detail
