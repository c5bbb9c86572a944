// The arguments of a GEMM, for all back ends.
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

  /// For a pointer-array batched GEMM: addresses that a kernel has written, first of all a's, then
  /// b's, then c's. They are 16-byte aligned if k is a multiple of 8, and 4-byte aligned if k is
  /// even.
  void* const* addresses = nullptr;
  /// Makes it a grouped GEMM, on a back end that does not pad experts: each GEMM's own m or k,
  /// which may be 0. The call's m or k then only estimates their sum. With a k of its own, c is
  /// float.
  const i64* sizes = nullptr;
  bool sizes_are_depths = false;

  /// The distance between the three lists in `addresses`. Without `sizes` each list is 16-byte
  /// aligned, or cuBLAS may refuse the call.
  static i64 list_stride(i64 batch, bool has_sizes) {
    return has_sizes ? batch : round_up(batch, 2);
  }

  double multiply_adds() const {
    return static_cast<double>((sizes != nullptr ? 1 : batch) * m) * static_cast<double>(n * k);
  }
};

}  // namespace berth::detail
