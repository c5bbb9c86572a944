// The optional arguments of a loss on distributed tensors.
#pragma once

#include <berth/loss/options.hpp>
#include <berth/parallel/spread_types.hpp>

namespace berth::detail {

template <class... D>
struct scalar_option<device_list<D...>> {
  scalar_option() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  scalar_option(Number value) : host(static_cast<double>(value)) {}
  template <class T>
  scalar_option(const replicated<T, D...>& value) : stored(access::of(value).parts()) {}
  template <class X, class Fix = placement_advice<replicated<element_of<X>, D...>, X>>
    requires(Distributed<X> || Tensor<X>)
  scalar_option(const X&) = delete;

  std::optional<double> host;
  variables stored;
};

template <class... D>
struct tensor_option<device_list<D...>> {
  tensor_option() = default;
  template <Floating T>
  tensor_option(const replicated<T, D...>& value)
      : parts(value.has_value() ? access::of(value).parts() : variables{}) {}
  template <class X, class Fix = placement_advice<replicated<float, D...>, X>>
    requires(Distributed<X> || Tensor<X>)
  tensor_option(const X&) = delete;

  variables parts;
};

template <class... D>
struct sharded_option {
  sharded_option() = default;
  template <Floating T>
  sharded_option(const sharded<T, D...>& value)
      : parts(value.has_value() ? access::of(value).parts : variables{}) {}
  template <class X, class Fix = placement_advice<sharded<float, D...>, X>>
    requires(Distributed<X> || Tensor<X>)
  sharded_option(const X&) = delete;

  variables parts;
};

template <class... D>
struct find_bias_option<device_list<D...>> : std::type_identity<sharded_option<D...>> {};

/// Every shard computes the outputs, so they are replicated.
template <class T, class... D>
struct output_option<T, device_list<D...>> {
  output_option() = default;
  output_option(replicated<T, D...>& value) : target(&value) {}
  template <class X, class Fix = placement_advice<replicated<T, D...>, X>>
    requires(Distributed<X> || Tensor<X>)
  output_option(const X&) = delete;

  replicated<T, D...>* target = nullptr;
};

}  // namespace berth::detail
