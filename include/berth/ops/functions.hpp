// Element-wise functions and activations.
#pragma once

#include <berth/detail/math/special.hpp>
#include <berth/ops/detail/elementwise.hpp>

#include <limits>

namespace berth {

/// `x` as another element type, on the same device. Floats round to nearest, and truncate and
/// saturate on the way to an integer. To the same type it is free.
template <Element To, Element T, Device D>
tensor<To, D> cast(const tensor<T, D>& x) {
  if constexpr (std::same_as<To, T>)
    return x;
  else
    return detail::apply_formula<To>("cast", detail::formula::copy, x);
}

template <Element T, Device D>
tensor<T, D> abs(const tensor<T, D>& x) {
  return detail::apply_formula<T>("abs", detail::formula::absolute, x);
}

/// Where `x` is neither infinite nor NaN.
template <Floating T, Device D>
tensor<bool, D> isfinite(const tensor<T, D>& x) {
  return detail::apply_formula<bool>("isfinite", detail::formula::less, abs(x),
                                     std::numeric_limits<float>::infinity());
}

template <Floating T, Device D>
tensor<bool, D> isnan(const tensor<T, D>& x) {
  return detail::apply_formula<bool>("isnan", detail::formula::not_equal, x, x);
}

/// Limits each element to [low, high]. The gradient is 0 outside.
template <Element T, Device D, detail::Number Low, detail::Number High>
auto clamp(const tensor<T, D>& x, Low low, High high) {
  using result = detail::result_of<tensor<T, D>, decltype(low + high)>;
  return detail::apply_formula<result>("clamp", detail::formula::clamp, x, low, high);
}

template <Floating T, Device D>
tensor<T, D> pow(const tensor<T, D>& x, float exponent) {
  return detail::apply_formula<T>("pow", detail::formula::power, x, exponent);
}

/// With a tensor of exponents, which broadcasts. The base may be a host number.
template <class Base, Floating T, Device D>
  requires detail::Operands<Base, tensor<T, D>>
auto pow(const Base& base, const tensor<T, D>& exponent) {
  return detail::apply_formula<detail::result_of<Base, tensor<T, D>>>("pow", detail::formula::power,
                                                                      base, exponent);
}

template <Floating T, Device D>
tensor<T, D> exp(const tensor<T, D>& x) {
  return detail::apply_formula<T>("exp", detail::formula::exp, x);
}

/// The natural logarithm.
template <Floating T, Device D>
tensor<T, D> log(const tensor<T, D>& x) {
  return detail::apply_formula<T>("log", detail::formula::log, x);
}

template <Floating T, Device D>
tensor<T, D> sqrt(const tensor<T, D>& x) {
  return detail::apply_formula<T>("sqrt", detail::formula::sqrt, x);
}

/// 1 / sqrt(x)
template <Floating T, Device D>
tensor<T, D> rsqrt(const tensor<T, D>& x) {
  return detail::apply_formula<T>("rsqrt", detail::formula::rsqrt, x);
}

/// `x` is in radians.
template <Floating T, Device D>
tensor<T, D> sin(const tensor<T, D>& x) {
  return detail::access::make<T, D>(sine_variable(detail::access::of(x), /*cosine=*/false));
}

/// `x` is in radians.
template <Floating T, Device D>
tensor<T, D> cos(const tensor<T, D>& x) {
  return detail::access::make<T, D>(sine_variable(detail::access::of(x), /*cosine=*/true));
}

template <Floating T, Device D>
tensor<T, D> tanh(const tensor<T, D>& x) {
  return detail::apply_formula<T>("tanh", detail::formula::tanh, x);
}

template <Floating T, Device D>
tensor<T, D> sigmoid(const tensor<T, D>& x) {
  return detail::apply_formula<T>("sigmoid", detail::formula::sigmoid, x);
}

template <Floating T, Device D>
tensor<T, D> relu(const tensor<T, D>& x) {
  return detail::apply_formula<T>("relu", detail::formula::relu, x);
}

/// x * sigmoid(x)
template <Floating T, Device D>
tensor<T, D> silu(const tensor<T, D>& x) {
  return detail::apply_formula<T>("silu", detail::formula::silu, x);
}

/// GELU in its exact form, with erf.
template <Floating T, Device D>
tensor<T, D> gelu(const tensor<T, D>& x) {
  return detail::apply_formula<T>("gelu", detail::formula::gelu, x);
}

/// GELU's tanh approximation, which GPT-2 and Gemma were trained with.
template <Floating T, Device D>
tensor<T, D> gelu_tanh(const tensor<T, D>& x) {
  return detail::apply_formula<T>("gelu_tanh", detail::formula::gelu_tanh, x);
}

template <Floating T, Device D>
tensor<T, D> floor(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("floor", detail::special::floor, detail::access::of(x)));
}

/// Ties go to the even number.
template <Floating T, Device D>
tensor<T, D> round(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("round", detail::special::round, detail::access::of(x)));
}

/// log(1 + x), accurate near 0.
template <Floating T, Device D>
tensor<T, D> log1p(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("log1p", detail::special::log1p, detail::access::of(x)));
}

template <Floating T, Device D>
tensor<T, D> erf(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("erf", detail::special::erf, detail::access::of(x)));
}

/// log(1 + exp(x)), without overflow.
template <Floating T, Device D>
tensor<T, D> softplus(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("softplus", detail::special::softplus, detail::access::of(x)));
}

/// log(sigmoid(x)), likewise.
template <Floating T, Device D>
tensor<T, D> log_sigmoid(const tensor<T, D>& x) {
  return detail::access::make<T, D>(
      special_variable("log_sigmoid", detail::special::log_sigmoid, detail::access::of(x)));
}

/// SwiGLU: silu(gate) * up, in one kernel.
template <Floating T, Device D>
tensor<T, D> swiglu(const tensor<T, D>& gate, const tensor<T, D>& up) {
  return detail::apply_formula<T>("swiglu", detail::formula::swiglu, gate, up);
}

template <class A, class B, class Fix = detail::advice<A, B>>
void swiglu(const A&, const B&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void isfinite(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void exp(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void log(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void sqrt(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void rsqrt(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void sin(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void cos(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void tanh(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void sigmoid(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void relu(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void silu(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void gelu(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void gelu_tanh(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void isnan(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void floor(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void round(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void log1p(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void erf(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void softplus(const X&) = delete;
template <class X, class Fix = detail::floating_advice<X>>
void log_sigmoid(const X&) = delete;
template <class X, detail::Number N, class Fix = detail::floating_advice<X>>
void pow(const X&, const N&) = delete;
template <class X, Tensor Y,
          class Fix = detail::advice_unless<Floating<detail::element_of<Y>>, X, Y>>
  requires(detail::Mixed<X, Y> || !Floating<detail::element_of<Y>>)
void pow(const X&, const Y&) = delete;

namespace detail {

BERTH_LAZY variable sine_variable(const variable& x, bool cosine);

BERTH_LAZY variable special_variable(const char* name, special which, const variable& x);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/ops/detail/functions.inl>
#endif
