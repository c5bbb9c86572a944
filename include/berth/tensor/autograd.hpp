// Autograd: reverse-mode automatic differentiation, across devices.
#pragma once

#include <berth/tensor/tensor.hpp>

namespace berth {

/// A new leaf with `x`'s elements, shared if they are contiguous. `backward` accumulates its
/// gradient, in float whatever `T` is.
template <Floating T, Device D>
tensor<T, D> trainable(const tensor<T, D>& x) {
  return detail::access::make<T, D>(detail::make_leaf(detail::access::of(x).value));
}

template <class X, class Fix = detail::floating_advice<X>>
void trainable(const X&) = delete;

/// The same elements, through which no gradient flows.
template <Element T, Device D>
tensor<T, D> detach(const tensor<T, D>& x) {
  return detail::access::make<T, D>(detail::access::of(x).value);
}

/// Scope guard that disables autograd on this thread, as `torch.no_grad`. Inside it, `+=`, `-=`,
/// `*=` and `/=` update a trainable tensor in place.
class [[nodiscard]] no_grad {
 public:
  [[nodiscard]] no_grad() : off_(detail::grad_mode::update) {}

 private:
  detail::recording_scope off_;
};

/// Where `backward` stops. It may be on any device.
template <class T, class D>
struct boundary {
  tensor<T, D> at;
};

/// Makes `backward` stop at `x`.
template <Floating T, Device D>
boundary<T, D> until(const tensor<T, D>& x) {
  return {x};
}

/// Adds the gradient of a one-element `loss` to every leaf that it depends on, on whatever device,
/// and frees the graph. Does not wait.
template <Floating T, Device D>
void backward(const tensor<T, D>& loss) {
  start_backward(detail::access::of(loss), {});
}

/// The same, starting from the given `gradient` of `y`.
template <Floating T, Floating G, Device D>
void backward(const tensor<T, D>& y, const tensor<G, D>& gradient) {
  start_backward(detail::access::of(y), detail::access::of(gradient).value);
}

/// The same, but returns the gradient that reaches the boundary instead of passing it on. The graph
/// before the boundary stays, for a later `backward` from there.
template <Floating T, Floating G, Device D, class U, class Other>
tensor<U, Other> backward(const tensor<T, D>& y, const tensor<G, D>& gradient,
                          const boundary<U, Other>& stop) {
  using detail::access;
  return access::make<U, Other>(
      start_backward(access::of(y), access::of(gradient).value, access::of(stop.at)));
}

/// The same from a one-element `loss`.
template <Floating T, Device D, class U, class Other>
tensor<U, Other> backward(const tensor<T, D>& loss, const boundary<U, Other>& stop) {
  using detail::access;
  return access::make<U, Other>(start_backward(access::of(loss), {}, access::of(stop.at)));
}

template <Tensor Y, Tensor G, class... Rest, class Fix = detail::device_advice<Y, G>>
void backward(const Y&, const G&, const Rest&...) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void backward(const X&) = delete;

namespace detail {

BERTH_LAZY array start_backward(const variable& root, array gradient, const variable& stop = {});

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/tensor/detail/autograd.inl>
#endif
