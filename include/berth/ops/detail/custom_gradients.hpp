// The types and devices of what a custom op's backward function returns.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <tuple>
#include <utility>
#include <vector>

namespace berth::detail {

template <class... X>
std::tuple<X...> as_tuple(std::tuple<X...> values) {
  return values;
}
template <class A, class B>
std::tuple<A, B> as_tuple(std::pair<A, B> values) {
  return values;
}
template <class T, class D>
std::tuple<tensor<T, D>> as_tuple(tensor<T, D> value) {
  return {std::move(value)};
}

template <class Forward, class Backward, class... Inputs>
using custom_gradients = decltype(as_tuple(std::declval<Backward&>()(
    std::declval<const std::invoke_result_t<Forward&, const Inputs&...>&>(),
    std::declval<const Inputs&>()...)));

template <class Gradients, class... Inputs>
struct custom_advice;
template <class... Gradients, class... Inputs>
struct custom_advice<std::tuple<Gradients...>, Inputs...>
    : first_mismatch<common_device<Inputs...>, device_of<Inputs>..., device_of<Gradients>...> {};

template <class Forward, class Backward, class... Inputs>
concept GradientsStray = requires {
  typename custom_advice<custom_gradients<Forward, Backward, Inputs...>, Inputs...>::type;
};

/// Maps the result's gradient and the inputs' values to the inputs' gradients.
using custom_backward = std::function<std::vector<array>(const array&, const std::vector<array>&)>;

BERTH_LAZY variable custom_variable(const std::function<variable()>& forward,
                                    custom_backward backward, const std::vector<variable>& inputs);

}  // namespace berth::detail
