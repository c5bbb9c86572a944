// Element-wise comparisons, logical operators and `where`.
#pragma once

#include <berth/ops/detail/elementwise.hpp>

namespace berth {

/// All six compare element by element, and broadcast. Either side may be a host number.
template <class A, class B>
  requires detail::Operands<A, B>
auto operator<(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::less, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator<=(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::less_equal, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator>(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::less, b, a);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator>=(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::less_equal, b, a);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator==(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::equal, a, b);
}

template <class A, class B>
  requires detail::Operands<A, B>
auto operator!=(const A& a, const B& b) {
  return detail::apply_formula<bool>("compare", detail::formula::not_equal, a, b);
}

template <Device D>
tensor<bool, D> operator!(const tensor<bool, D>& mask) {
  return mask == 0;
}

template <Device D>
tensor<bool, D> operator&(const tensor<bool, D>& a, const tensor<bool, D>& b) {
  return detail::apply_formula<bool>("and", detail::formula::minimum, a, b);
}

template <Device D>
tensor<bool, D> operator|(const tensor<bool, D>& a, const tensor<bool, D>& b) {
  return detail::apply_formula<bool>("or", detail::formula::maximum, a, b);
}

/// `yes` where the mask is true and `no` elsewhere. Each is a tensor or a host number.
template <Device D, class A, class B>
  requires detail::Operands<tensor<bool, D>, A, B>
auto where(const tensor<bool, D>& mask, const A& yes, const B& no) {
  return detail::apply_formula<detail::result_of<A, B>>("where", detail::formula::select, mask, yes,
                                                        no);
}

template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator<(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator<=(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator>(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator>=(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator==(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::device_advice<A, B>>
void operator!=(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::advice<A, B>>
void operator&(const A&, const B&) = delete;
template <Tensor A, Tensor B, class Fix = detail::advice<A, B>>
void operator|(const A&, const B&) = delete;
template <class Mask, class A, class B,
          class Fix = detail::advice_unless<
              !Tensor<Mask> || std::same_as<detail::element_of<Mask>, bool>, Mask, A, B>>
void where(const Mask&, const A&, const B&) = delete;

}  // namespace berth
