// Weights and their products, with element types and devices erased.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/quant/detail/matrix.hpp>

namespace berth::detail {

// These two are defined in quantized.inl.
shared_quantized quantize_array(const array& x, quant_format format);
variable quantized_matmul(const variable& x, const shared_quantized& q);

/// A weight with its types erased. It has one of the two parts.
struct weight_data {
  variable plain;
  shared_quantized packed;

  shape extents() const { return packed ? packed->extents : plain.value.extents; }
  device& place() const { return packed ? packed->place() : plain.value.place(); }

  /// The plain array itself if it has that type, otherwise a new one.
  array values(dtype type) const {
    return packed ? dequantized(*packed, type) : as_type(plain.value, type);
  }
};

/// [count, out, in], without a gradient. Each matrix is asked for once, when its turn comes.
/// Defined in quantized.inl.
weight_data stacked_weights(i64 count, const std::function<weight_data(i64)>& matrix_at,
                            const std::function<std::string(i64)>& name_of);

[[gnu::noinline]] inline variable weight_matmul(const variable& x, const weight_data& w) {
  return w.packed ? quantized_matmul(x, w.packed)
                  : matmul_variables("matmul_transposed", x, w.plain, /*flipped=*/true);
}

}  // namespace berth::detail
