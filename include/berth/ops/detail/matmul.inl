// GEMMs with broadcasting, and their gradients.
#pragma once

#include <berth/detail/backend/multiply.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

/// [m, k] by [k, n], or with one batch axis on both. With `flipped`, b is [n, k].
BERTH_LAZY inline variable recorded_gemm(const variable& a, const variable& b, bool flipped) {
  const auto oriented = [flipped](const array& x) { return flipped ? transposed(x) : x; };
  const array y = multiply(a.value, oriented(b.value));
  if (shard_watch* watch = shard_watch::current())
    watch->record_gemm(y, a.value, oriented(b.value));
  return record("matmul", y, {a.origin, b.origin},
                [oriented, left = saved(b.tracked() ? a.value : array{}),
                 right = saved(a.tracked() ? b.value : array{})](const array& gradient,
                                                                 gradient_sink& inputs) {
                  if (inputs.wants(0)) {
                    const array other = transposed(oriented(*right));
                    const gradient_buffer to = inputs.buffer(0);
                    multiply_into(to.data, gradient, other, 1, to.beta());
                  }
                  if (inputs.wants(1)) {
                    const array other = transposed(*left);
                    const gradient_buffer to = inputs.buffer(1);
                    multiply_into(oriented(to.data), other, gradient, 1, to.beta());
                  }
                });
}

BERTH_OUT_OF_LINE variable matmul_variables(const char* name, const variable& a, const variable& b,
                                            bool flipped) {
  const shape& left = a.value.extents;
  const shape& right = b.value.extents;
  const bool column = right.rank() == 1;
  require(left.rank() >= 1 && right.rank() >= 1 && left[-1] == right[flipped || column ? -1 : -2],
          name, ": the shapes ", left, " and ", right, " do not fit");
  const i64 k = left[-1];
  if (column)
    return reshape_variable(matmul_variables(name, a, reshape_variable(b, {k, 1}), false),
                            leading(left));
  const i64 n = right[flipped ? -2 : -1];
  if (right.rank() == 2) {
    if (left.rank() == 2) return recorded_gemm(a, b, flipped);
    return reshape_variable(
        recorded_gemm(reshape_variable(a, {leading(left).elements(), k}), b, flipped),
        appended(leading(left), {n}));
  }
  const bool row = left.rank() == 1;
  const i64 m = row ? 1 : left[-2];
  const shape batch =
      broadcast(name, axes(left, 0, left.rank() - 2), axes(right, 0, right.rank() - 2));
  const auto stacked = [&](const variable& x, i64 rows, i64 columns) {
    return reshape_variable(expand_variable(x, appended(batch, {rows, columns})),
                            {batch.elements(), rows, columns});
  };
  return reshape_variable(
      recorded_gemm(stacked(a, m, k), stacked(b, right[-2], right[-1]), flipped),
      appended(batch, row ? shape{n} : shape{m, n}));
}

}  // namespace berth::detail
