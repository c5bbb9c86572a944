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
struct layer_group {
  std::vector<linear_data> layers;
  /// Optional: one matrix in which the layers' weights lie. See `projection`.
  array joined{};
};

struct norm_data {
  variable weight;
  float epsilon = 0;
};

}  // namespace berth::detail
