// Ranks that load the same tensors together, each of which reads only its share from the files.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/tensor/detail/region.hpp>

namespace berth::detail {

struct shared_reading {
  /// Every rank reads a smaller tensor whole, which is faster than a collective.
  static constexpr i64 least_elements = 1024;

  device* place;  ///< for tensors that the host needs
  /// The flat range that this rank reads of a tensor with so many elements.
  std::function<region(i64 elements)> share;
  /// Fills in the other ranks' ranges. Collective.
  std::function<void(const array&)> complete;

  /// Null unless this thread loads together with other ranks.
  BERTH_SHARED static const shared_reading*& current() {
    thread_local const shared_reading* reading = nullptr;
    return reading;
  }
};

}  // namespace berth::detail
