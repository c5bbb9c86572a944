// Differentiable operations of the caller's own.
#pragma once

#include <berth/backend/map.hpp>
#include <berth/tensor/autograd.hpp>

#include <tuple>
#include <utility>

namespace berth {
namespace detail {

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

void add_custom_gradient(gradient_sink& inputs, std::size_t input, const variable& gradient);

}  // namespace detail

/// Returns `forward(inputs...)`, whose gradient comes from `backward(gradient, inputs...)`. That
/// returns a tensor, pair or tuple with one gradient for each input, on the inputs' device; a
/// tensor without a value stands for none. Neither function is recorded.
template <class Forward, class Backward, Tensor... Inputs>
  requires(!detail::Mixed<Inputs...> && !detail::GradientsStray<Forward, Backward, Inputs...>)
auto custom_op(Forward forward, Backward backward, const Inputs&... inputs) {
  using namespace detail;
  using result = std::invoke_result_t<Forward&, const Inputs&...>;
  using T = typename result::value_type;
  static_assert(
      std::tuple_size_v<custom_gradients<Forward, Backward, Inputs...>> == sizeof...(Inputs),
      "a custom op's backward returns one gradient for each input");
  const array y = [&] {
    const no_grad off;
    return access::take(forward(inputs...)).value;
  }();
  const std::array<saved, sizeof...(Inputs)> kept{access::of(inputs).value...};
  auto derive = [backward = std::move(backward), kept](const array& gradient,
                                                       gradient_sink& sink) mutable {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      const auto gradients = as_tuple(
          backward(access::make<T, device_of<result>>(as_dense(gradient)),
                   access::make<typename Inputs::value_type, device_of<Inputs>>(*kept[I])...));
      (add_custom_gradient(sink, I, access::raw(std::get<I>(gradients))), ...);
    }(std::index_sequence_for<Inputs...>{});
  };
  return access::make<T, device_of<result>>(
      record("custom_op", y, {access::of(inputs).origin...}, std::move(derive)));
}

template <class Forward, class Backward, Tensor... Inputs, class Fix = detail::advice<Inputs...>>
void custom_op(const Forward&, const Backward&, const Inputs&...) = delete;

template <class Forward, class Backward, Tensor... Inputs,
          std::enable_if_t<!detail::Mixed<Inputs...>, int> = 0,
          class Fix = typename detail::custom_advice<
              detail::custom_gradients<Forward, Backward, Inputs...>, Inputs...>::type>
void custom_op(Forward, Backward, const Inputs&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/impl/custom.hpp>
#endif
