// Layers with their types erased.
#pragma once

#include <berth/quant/weight.hpp>

#include <span>
#include <vector>

namespace berth::detail {

BERTH_SHARED inline bool& adapters_on() {
  thread_local bool on = true;
  return on;
}

class dispatch;

/// y = x W', or y += that, where the weights' outputs lie side by side in y. With `experts`, there
/// is one weight, a uniform quantized stack, and each expert's rows are multiplied with its matrix.
using rows_product = void(const array& y, bool accumulate, const array& x,
                          std::span<const weight_data> weights, const dispatch* experts);

/// Defined in decoding.inl. With more than a few rows it calls BLAS.
rows_product multiply_few_rows;

/// Set while `decoding`. As it is a pointer, a program that only trains compiles none of its
/// kernels.
BERTH_SHARED inline rows_product*& few_rows_product() {
  thread_local rows_product* product = nullptr;
  return product;
}

struct adapter_data {
  variable a{}, b{};  ///< absent if the layer has no adapter
  float scale = 0, dropout = 0;
  u64 seed = 0;
};

struct linear_data {
  weight_data weight;
  variable bias;
  adapter_data adapter;
};

/// Linear layers that read the same input, such as q, k and v. Their outputs lie side by side.
using layer_group = std::vector<linear_data>;

/// Zeros after the outputs of each layer of a group, or after the inputs of a single layer.
struct zero_padding {
  i64 outputs = 0, inputs = 0;
};

/// The zeros that make a gated MLP of this width fast on `place`.
inline i64 width_padding(const device& place, i64 width) {
  return round_up(width, place.tuning().width_multiple) - width;
}

struct norm_data {
  variable weight{};  ///< absent if there is no norm
  float epsilon = 0, offset = 0;
};

variable rms_norm_variable(const variable& input, const norm_data& norm);

/// `part(x)`, of which only x is kept for the backward pass.
variable recomputed(const std::function<variable(const variable&)>& part, const variable& x);

}  // namespace berth::detail
