// How the typed layer reaches the erased data inside tensors and weights.
#pragma once

#include <berth/tensor/detail/advice.hpp>
#include <berth/tensor/detail/tags.hpp>
#include <berth/tensor/detail/variable.hpp>

namespace berth::detail {

/// The device on which a typed value of `D` must be, or null if that is not known.
template <class D>
device* expected_device() {
  return &device_for<D>();
}

/// Throws if `x` has a value, and is not on the `expected` device.
BERTH_LAZY void require_device(const array& x, device* (*expected)());
BERTH_LAZY void require_device(const variable& x, device* (*expected)());

/// Converts between typed and erased tensors.
struct access {
  /// Throws for a tensor that is default-constructed or moved from.
  template <class T, class D>
  static const variable& of(const tensor<T, D>& x) {
    return checked(x.data_);
  }

  template <class T, class D>
  static variable take(tensor<T, D>&& x) {
    checked(x.data_);
    return std::move(x.data_);
  }

  /// May be empty.
  template <class T, class D>
  static const variable& raw(const tensor<T, D>& x) {
    return x.data_;
  }
  template <class T, class D>
  static variable& raw(tensor<T, D>& x) {
    return x.data_;
  }

  /// From an array or a variable. Throws unless it is on `D`.
  template <class T, class D, class Erased>
  static tensor<T, D> make(Erased&& data) {
    require_device(data, &expected_device<D>);
    return {access{}, std::forward<Erased>(data)};
  }

  /// The same conversions for weights, which have a private `erased()` and a constructor from it.
  template <class Typed>
  static auto of(const Typed& x) -> decltype(x.erased()) {
    return x.erased();
  }
  template <class Typed, class... Erased>
  static Typed typed(Erased... data) {  // NOLINT(performance-unnecessary-value-param): most move
    return Typed(std::move(data)...);
  }

  /// A distributed tensor's part on `D`.
  template <class D, class Distributed>
  static auto part(const Distributed& x) {
    return x.template part<D>();
  }

  BERTH_LAZY static const variable& checked(const variable& x);
};

template <class T, class D>
std::vector<variable> variables_of(const std::vector<tensor<T, D>>& parts) {
  std::vector<variable> erased;
  erased.reserve(parts.size());
  for (const auto& part : parts) erased.push_back(access::of(part));
  return erased;
}

}  // namespace berth::detail
