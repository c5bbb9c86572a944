// The types of the losses' optional arguments, which take a tensor only if it is on their device.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <optional>

namespace berth::detail {

/// A host number or a one-element tensor, or neither.
struct scalar_value {
  std::optional<double> host;
  variable stored;

  explicit operator bool() const { return host || stored; }
};

template <class D>
struct scalar_option : scalar_value {
  scalar_option() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  scalar_option(Number value) : scalar_value{static_cast<double>(value), {}} {}
  template <class T>
  scalar_option(const tensor<T, D>& value) : scalar_value{{}, access::of(value)} {}
  template <class T, class Other, class Fix = advice<D, Other>>
  scalar_option(const tensor<T, Other>&) = delete;
};

template <class D>
struct tensor_option {
  tensor_option() = default;
  template <Floating T>
  tensor_option(const tensor<T, D>& value) : data(access::raw(value)) {}
  template <class T, class Other, class Fix = advice_unless<Floating<T>, D, tensor<T, Other>>>
  tensor_option(const tensor<T, Other>&) = delete;

  variable data;
};

template <class D>
struct find_bias_option : std::type_identity<tensor_option<D>> {};

template <class D>
using bias_option = typename find_bias_option<D>::type;

/// Refers to the caller's tensor, which gets a new value.
template <class T, class D>
struct output_option {
  output_option() = default;
  output_option(tensor<T, D>& target) : data(&access::raw(target)) {}
  template <class U, class Other, class Fix = conversion_advice<T, D, U, Other>>
  output_option(const tensor<U, Other>&) = delete;

  variable* data = nullptr;
};

/// Shares the caller's tensor, whose elements are written.
template <class T, class D>
struct buffer_option {
  buffer_option() = default;
  buffer_option(const tensor<T, D>& target) : data(access::of(target).value) {}
  template <class U, class Other, class Fix = conversion_advice<T, D, U, Other>>
  buffer_option(const tensor<U, Other>&) = delete;

  array data;
};

}  // namespace berth::detail
