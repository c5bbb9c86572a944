// Quantizing an array, and the product with a quantized matrix.
#pragma once

#include <berth/detail/backend/multiply.hpp>
#include <berth/quant/quantized.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE shared_quantized quantize_array(const array& x, quant_format format) {
  return quantized_from(x.place(), fresh_layout(format, x.extents), i64{1} << 26,
                        [&](i64 first, i64 count) { return sliced(x, 0, first, count); });
}

BERTH_OUT_OF_LINE variable quantized_product(const variable& x, const shared_quantized& q) {
  const shape& left = x.value.extents;
  require(left.rank() >= 1 && left[-1] == q->extents[1], "matmul_transposed: the shapes ", left,
          " and ", q->extents, " do not fit");
  const dtype type = x.value.type;
  const variable rows = reshape_variable(x, {leading(left).elements(), left[-1]});
  const variable out =
      record("matmul_transposed", multiply(rows.value, transposed(dequantized(*q, type))),
             {rows.origin}, [q, type](const array& gradient, gradient_sink& inputs) {
               const array values = dequantized(*q, type);
               const gradient_buffer to = inputs.buffer(0);
               multiply_into(to.data, gradient, values, 1, to.beta());
             });
  return reshape_variable(out, appended(leading(left), {q->extents[0]}));
}

}  // namespace berth::detail
