// Custom autograd functions, as PyTorch's `autograd.Function`.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/ops/detail/custom_gradients.hpp>
#include <berth/tensor/autograd.hpp>

#include <tuple>
#include <utility>
#include <vector>

namespace berth {

/// Returns `forward(inputs...)`, whose gradient comes from `backward(gradient, inputs...)`. That
/// returns a tensor, pair or tuple with one gradient for each input, on the inputs' device; a
/// tensor without a value stands for none. Neither function is recorded, so this throws if
/// `forward` captures a tensor that needs a gradient: make that an input, or `detach` it.
template <class Forward, class Backward, Tensor... Inputs>
  requires(!detail::Mixed<Inputs...> && !detail::GradientsStray<Forward, Backward, Inputs...>)
auto custom_op(Forward forward, Backward backward, const Inputs&... inputs) {
  using namespace detail;
  using result = std::invoke_result_t<Forward&, const Inputs&...>;
  using T = typename result::value_type;
  static_assert(
      std::tuple_size_v<custom_gradients<Forward, Backward, Inputs...>> == sizeof...(Inputs),
      "a custom op's backward returns one gradient for each input");
  auto derive = [backward = std::move(backward)](const array& gradient,
                                                 const std::vector<array>& values) mutable {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      const auto gradients = as_tuple(
          backward(access::make<T, device_of<result>>(gradient),
                   access::make<typename Inputs::value_type, device_of<Inputs>>(values[I])...));
      return std::vector<array>{access::raw(std::get<I>(gradients)).value...};
    }(std::index_sequence_for<Inputs...>{});
  };
  return access::make<T, device_of<result>>(
      custom_variable([&] { return access::take(forward(inputs...)); }, std::move(derive),
                      {access::of(inputs)...}));
}

template <class Forward, class Backward, Tensor... Inputs,
          class Fix = detail::device_advice<Inputs...>>
void custom_op(const Forward&, const Backward&, const Inputs&...) = delete;

template <class Forward, class Backward, Tensor... Inputs,
          std::enable_if_t<!detail::Mixed<Inputs...>, int> = 0,
          class Fix = typename detail::custom_advice<
              detail::custom_gradients<Forward, Backward, Inputs...>, Inputs...>::type>
void custom_op(Forward, Backward, const Inputs&...) = delete;

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/custom.inl>
#endif
