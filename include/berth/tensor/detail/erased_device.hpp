// A type-erased device tag, so that single-device code is compiled once for all devices.
//
// Code that is instantiated for `erased_device` still cannot mix devices. A thin typed wrapper sets
// the real device with `erased_device_scope`, and each tensor is checked against it at run time.
// Users never see the tag.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth::detail {

struct erased_device {};

template <>
inline constexpr bool is_tag<erased_device> = true;

/// Sets the device on which this thread creates `erased_device` tensors. Operations on existing
/// tensors need no scope.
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
