// Layers with their types erased.
#pragma once

#include <berth/quant/weight.hpp>

#include <vector>

namespace berth::detail {

using node_inputs = std::vector<std::shared_ptr<node>>;

/// What one call of a layer hands down to its parts.
struct layer_pass {
  array dropout_keys{};  ///< one for each token; without them no adapter drops out
  pass_context context = pass_context::current();
};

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

  bool operator==(const zero_padding&) const = default;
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
