// Compiling typed code once for all ordinals.
//
// Code that lives on a single device is the same for every tag. Written for the tag `stand_in`, it
// is still checked to use one device, and is instantiated once. A thin typed wrapper owns it, and
// says which device that is. Each of its tensors is checked against that at run time. The tag never
// reaches a user.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth::detail {

struct stand_in {};

template <>
inline constexpr bool is_tag<stand_in> = true;

/// Says on which device `stand_in` makes new tensors, for this thread, until the end of the scope.
/// Operations on existing tensors need none.
struct standing_in : scoped_value<device*> {
  explicit standing_in(device& place) : scoped_value(current(), &place) {}

  BERTH_SHARED static device*& current() {
    thread_local device* place = nullptr;
    return place;
  }
};

template <>
inline device& device_for<stand_in>() {
  require<std::logic_error>(standing_in::current() != nullptr, "stand_in: no device is in scope");
  return *standing_in::current();
}

template <>
inline device* expected_device<stand_in>() {
  return standing_in::current();
}

/// The same tensor under another tag for its device.
template <class To, class T, class From>
tensor<T, To> retagged(const tensor<T, From>& x) {
  return access::make<T, To>(access::raw(x));
}

}  // namespace berth::detail
