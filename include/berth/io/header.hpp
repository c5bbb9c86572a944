// What the header of a safetensors file says about a tensor.
#pragma once

#include <berth/base/shape.hpp>

#include <string_view>

namespace berth {

/// A tensor in a safetensors file.
struct safetensors_entry {
  std::string_view dtype;  ///< as the file spells it: "BF16", "F8_E4M3"
  berth::shape shape;
  std::size_t offset = 0;  ///< from the start of the data
  std::size_t bytes = 0;
};

}  // namespace berth
