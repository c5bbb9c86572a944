// Arithmetic on tensors and host numbers. Shapes broadcast as in NumPy. Two element types give the
// wider one, and a floating-point type beats an integer one.
#pragma once

#include <berth/ops/detail/elementwise.hpp>

namespace berth {

template <class A, class B>
  requires detail::Operands<A, B>
auto operator+(const A& a, const B& b) {
  return detail::apply_formula<detail::result_of<A, B>>("add", detail::formula::add, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator-(const A& a, const B& b) {
  return detail::apply_formula<detail::result_of<A, B>>("subtract", detail::formula::subtract, a,
                                                        b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator*(const A& a, const B& b) {
  return detail::apply_formula<detail::result_of<A, B>>("multiply", detail::formula::multiply, a,
                                                        b);
}

/// Integers divide as floats.
template <class A, class B>
  requires detail::Operands<A, B>
auto operator/(const A& a, const B& b) {
  using T = std::conditional_t<Floating<detail::result_of<A, B>>, detail::result_of<A, B>, float>;
  return detail::apply_formula<T>("divide", detail::formula::divide, a, b);
}

/// Propagates NaN. A tie splits the gradient.
template <class A, class B>
  requires detail::Operands<A, B>
auto minimum(const A& a, const B& b) {
  return detail::apply_formula<detail::result_of<A, B>>("minimum", detail::formula::minimum, a, b);
}

/// Propagates NaN. A tie splits the gradient.
template <class A, class B>
  requires detail::Operands<A, B>
auto maximum(const A& a, const B& b) {
  return detail::apply_formula<detail::result_of<A, B>>("maximum", detail::formula::maximum, a, b);
}

template <Element T, Device D>
auto operator-(const tensor<T, D>& x) {
  return x * -1;
}

/// Compound assignment rebinds `a`, so other handles keep the old value. Under `no_grad` it instead
/// updates a trainable tensor in place, if the shape is unchanged, so its optimizer still holds it.
template <Tensor A, class B>
  requires detail::Operands<A, B>
A& operator+=(A& a, const B& b) {
  return detail::updated(a, a + b);
}

template <Tensor A, class B>
  requires detail::Operands<A, B>
A& operator-=(A& a, const B& b) {
  return detail::updated(a, a - b);
}

template <Tensor A, class B>
  requires detail::Operands<A, B>
A& operator*=(A& a, const B& b) {
  return detail::updated(a, a * b);
}

template <Tensor A, class B>
  requires detail::Operands<A, B>
A& operator/=(A& a, const B& b) {
  return detail::updated(a, a / b);
}

template <class A, class B, class Fix = detail::device_advice<A, B>>
  requires(!detail::DistributedTerms<A, B>)
void operator+(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
  requires(!detail::DistributedTerms<A, B>)
void operator-(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
  requires(!detail::DistributedFactors<A, B>)
void operator*(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
  requires(!detail::DistributedQuotient<A, B>)
void operator/(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void minimum(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void maximum(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void operator+=(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void operator-=(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void operator*=(const A&, const B&) = delete;
template <class A, class B, class Fix = detail::device_advice<A, B>>
void operator/=(const A&, const B&) = delete;

}  // namespace berth
