// Matrix multiplication (GEMM).
#pragma once

#include <berth/ops/layout.hpp>

namespace berth {

/// [..., m, k] times [..., k, n], by NumPy's rules for batch axes and vectors. Sums are in float.
template <Floating T, Device D>
tensor<T, D> matmul(const tensor<T, D>& a, const tensor<T, D>& b) {
  return detail::access::make<T, D>(
      matmul_variables("matmul", detail::access::of(a), detail::access::of(b), /*flipped=*/false));
}

/// [..., in] times the transpose of an [out, in] weight, as checkpoints store it. A trainable
/// weight's gradient is never rounded to `T`.
template <Floating T, Device D>
tensor<T, D> matmul_transposed(const tensor<T, D>& x, const tensor<T, D>& weight) {
  return detail::access::make<T, D>(matmul_variables("matmul_transposed", detail::access::of(x),
                                                     detail::access::of(weight), /*flipped=*/true));
}

template <class... A, class Fix = detail::advice<A...>>
void matmul(const A&...) = delete;
template <class... A, class Fix = detail::advice<A...>>
void matmul_transposed(const A&...) = delete;

namespace detail {

BERTH_LAZY variable matmul_variables(const char* name, const variable& a, const variable& b,
                                     bool flipped);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/matmul.inl>
#endif
