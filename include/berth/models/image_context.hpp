// What a family's vision tower is told of a batch's images.
#pragma once

#include <berth/io/image.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {

/// A tower is called with the pixels and with this. The pixels are normalised, and have a square
/// for each image token: [tokens, side, side, 3]. It returns [tokens, hidden].
template <class D>
struct image_context {
  std::vector<image_place> images;       ///< at least one; each begins where the one before ends
  tensor<std::int64_t, D> dropout_keys;  ///< one a token; without a value, no adapter drops out
  bool recompute = false;  ///< the tower learns, and should keep only each block's input
};

}  // namespace berth
