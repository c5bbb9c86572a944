// Layers with their types erased.
#pragma once

#include <berth/quant/weight.hpp>

#include <vector>

namespace berth::detail {

BERTH_SHARED inline bool& adapters_on() {
  thread_local bool on = true;
  return on;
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

struct norm_data {
  variable weight{};  ///< absent if there is no norm
  float epsilon = 0, offset = 0;
};

variable rms_norm_variable(const variable& input, const norm_data& norm);

/// `part(x)`, of which only x is kept for the backward pass.
variable recomputed(const std::function<variable(const variable&)>& part, const variable& x);

}  // namespace berth::detail
