// Compiling typed code once for all ordinals.
//
// Code that lives on a single device is the same for every tag. Written for the tag
// `erased_device`, it is still checked to use one device, and is instantiated once. A thin typed
// wrapper owns it, and says which device that is. Each of its tensors is checked against that at
// run time. The tag never reaches a user.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth::detail {

struct erased_device {};

template <>
inline constexpr bool is_tag<erased_device> = true;

/// Says on which device `erased_device` makes new tensors, for this thread, until the end of the
/// scope. Operations on existing tensors need none.
struct erased_device_scope : scoped_value<device*> {
  explicit erased_device_scope(device& place) : scoped_value(current(), &place) {}

  BERTH_SHARED static device*& current() {
    thread_local device* place = nullptr;
    return place;
  }
};

template <>
inline device& device_for<erased_device>() {
  require<std::logic_error>(erased_device_scope::current() != nullptr,
                            "erased_device: no device is in scope");
  return *erased_device_scope::current();
}

template <>
inline device* expected_device<erased_device>() {
  return erased_device_scope::current();
}

/// The same tensor under another tag for its device.
template <class To, class T, class From>
tensor<T, To> retagged(const tensor<T, From>& x) {
  return access::make<T, To>(access::raw(x));
}

}  // namespace berth::detail
