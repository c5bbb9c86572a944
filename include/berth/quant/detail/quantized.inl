// Quantizing, stacking, and the GEMM with a quantized matrix.
#pragma once

#include <berth/detail/backend/multiply.hpp>
#include <berth/quant/quantized.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE shared_quantized quantize_array(const array& x, quant_format format) {
  return quantized_from(x.place(), fresh_layout(format, x.extents), i64{1} << 26,
                        [&](i64 first, i64 count) { return sliced(x, 0, first, count); });
}

BERTH_OUT_OF_LINE weight_data stacked_weights(i64 count,
                                              const std::function<weight_data(i64)>& matrix_at,
                                              const std::function<std::string(i64)>& name_of) {
  require(count >= 1, "stack_weights: there must be at least one matrix");
  const auto kind_of = [](const weight_data& w) {
    if (!w.packed) return text(w.extents(), " in plain values");
    return text(w.extents(), " in ", w.packed->bits(),
                w.packed->affine() ? " affine bits" : " bits");
  };
  std::string kind;
  std::vector<shared_quantized> packed;
  array plain;
  for (i64 i = 0; i < count; ++i) {
    const weight_data own = matrix_at(i);
    if (i == 0) kind = kind_of(own);
    require(own.extents().rank() == 2 && kind_of(own) == kind, name_of(i), " is ", kind_of(own),
            ", but a stack needs matrices that are all like ", name_of(0), ", which is ", kind);
    if (own.packed) {
      packed.push_back(own.packed);
      continue;
    }
    const array& values = own.plain.value;
    if (i == 0) plain = allocate(values.place(), values.type, appended({count}, values.extents));
    assign(sliced(plain, 0, i, 1), values);
  }
  return {plain, plain ? nullptr : stack_of(std::move(packed))};
}

BERTH_OUT_OF_LINE variable quantized_matmul(const variable& x, const shared_quantized& q) {
  const shape& left = x.value.extents;
  require(left.rank() >= 1 && q->extents.rank() == 2 && left[-1] == q->extents[1],
          "matmul_transposed: the shapes ", left, " and ", q->extents, " do not fit");
  const dtype type = x.value.type;
  const variable rows = reshape_variable(x, {leading(left).elements(), left[-1]});
  const variable out =
      record("matmul_transposed", multiply(rows.value, transposed(dequantized(*q, type))),
             {rows.origin}, [q, type](const array& gradient, gradient_sink& inputs) {
               const array values = dequantized(*q, type);
               const gradient_buffer to = inputs.buffer(0);
               multiply_into(to.data, gradient, values, 1, to.beta());
             });
  if (shard_watch* watch = shard_watch::current()) watch->record_gemm(out.value, rows.value, {});
  return reshape_variable(out, appended(leading(left), {q->extents[0]}));
}

}  // namespace berth::detail
