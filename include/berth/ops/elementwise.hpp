// What the element-wise operations share: operands, result types, and the derivative of each
// formula.
#pragma once

#include <berth/backend/reduce.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth::detail {

template <class X>
concept Number = std::is_arithmetic_v<X> || Floating<X>;

/// Tensors on one device and host numbers, with at least one tensor.
template <class... A>
concept Operands = (... && (Tensor<A> || Number<A>)) && (... || Tensor<A>) && !Mixed<A...>;

/// Floating point beats integers and the wider beats the narrower; bf16 with f16 gives float.
template <class T, class U>
using promoted = std::conditional_t<
    std::same_as<T, U>, T,
    std::conditional_t<Floating<T>, std::conditional_t<Floating<U>, float, T>,
                       std::conditional_t<Floating<U>, U,
                                          std::conditional_t<(sizeof(T) == 8 || sizeof(U) == 8),
                                                             i64, std::int32_t>>>>;

template <class A, class B>
auto find_result() {
  if constexpr (Tensor<A> && Tensor<B>) {
    return promoted<typename A::value_type, typename B::value_type>{};
  } else if constexpr (Tensor<B>) {
    return find_result<B, A>();
  } else if constexpr (!Tensor<A>) {
    return std::conditional_t<std::is_integral_v<A> && std::is_integral_v<B>, i64, float>{};
  } else if constexpr (Floating<typename A::value_type>) {
    return typename A::value_type{};  // a host number does not widen a tensor
  } else if constexpr (std::is_integral_v<B>) {
    return std::conditional_t<std::same_as<typename A::value_type, bool>, i64,
                              typename A::value_type>{};
  } else {
    return float{};
  }
}

template <class A, class B>
using result_of = decltype(find_result<A, B>());

/// A tensor or a host number, as an argument of a differentiable operation.
struct term {
  term() = default;
  term(variable x) : data(std::move(x)) {}
  template <class T, class D>
  term(const tensor<T, D>& x) : data(access::of(x)) {}
  template <Number N>
  term(N value) : number(static_cast<std::conditional_t<Floating<N>, float, N>>(value)) {}

  operand get() const { return data ? operand(data.value) : number; }

  variable data;
  operand number;
};

/// A term that a derivative needs.
class saved_term {
 public:
  saved_term(const term& from, bool needed)
      : value_(needed ? from.data.value : array{}), number_(from.number) {}
  operator operand() const { return *value_ ? operand(*value_) : number_; }

 private:
  saved value_;
  operand number_;
};

/// The gradient of operand `input` of `which`, before it is summed over broadcast axes.
inline array derivative(formula which, std::size_t input, const array& g, const operand& a,
                        const operand& b, const operand& c, const array& y) {
  const bool first = input == 0;
  switch (which) {
    case formula::subtract: return first ? g : map(formula::multiply, g, -1.0F);
    case formula::multiply: return map(formula::multiply, g, first ? b : a);
    case formula::divide:
      return first ? map(formula::divide, g, b) : map(formula::divisor_gradient, g, a, b);
    case formula::minimum: return map(formula::smaller_gradient, g, first ? a : b, first ? b : a);
    case formula::maximum: return map(formula::smaller_gradient, g, first ? b : a, first ? a : b);
    case formula::absolute: return map(formula::absolute_gradient, g, a);
    case formula::exp: return map(formula::multiply, g, y);
    case formula::log: return map(formula::divide, g, a);
    case formula::sqrt: return map(formula::sqrt_gradient, g, y);
    case formula::tanh: return map(formula::tanh_gradient, g, y);
    case formula::sigmoid: return map(formula::sigmoid_gradient, g, y);
    case formula::relu: return map(formula::relu_gradient, g, y);
    case formula::gelu: return map(formula::gelu_gradient, g, a);
    case formula::silu: return map(formula::swiglu_gradient, g, a, 1.0F);
    case formula::swiglu: {
      if (first) return map(formula::swiglu_gradient, g, a, b);
      array out = allocate_like(g);
      map_into(out, formula::swiglu, a, g);
      return out;
    }
    case formula::select: {
      array out = allocate_like(g);
      map_into(out, formula::select, a, input == 1 ? g : operand(0.0F),
               input == 1 ? operand(0.0F) : g);
      return out;
    }
    case formula::clamp: {
      const array scratch = allocate(g.place(), dtype::f32, g.extents);
      map_into(scratch, formula::clamp, a, b, c);
      map_into(scratch, formula::equal, scratch, a);
      return map(formula::select, scratch, g, 0.0F);
    }
    case formula::power: {
      array slope = allocate(g.place(), dtype::f32, g.extents);
      map_into(slope, formula::power, a, b.real == 0 ? 0.0F : b.real - 1);
      map_into(slope, formula::multiply, slope, b);
      map_into(slope, formula::multiply, slope, g);
      return slope;
    }
    default: return g;  // copy and add
  }
}

/// `which` over broadcast operands, recorded for autograd. At least one is a tensor.
[[gnu::noinline]] inline variable elementwise(const char* name, formula which, dtype type,
                                              const term& a, const term& b = {},
                                              const term& c = {}) {
  shape extents;
  device* place = nullptr;
  for (const term* input : {&a, &b, &c}) {
    if (!input->data) continue;
    extents = broadcast(name, extents, input->data.value.extents);
    place = &input->data.value.place();
  }
  const array y = allocate(*place, type, extents);
  map_into(y, which, a.get(), b.get(), c.get());
  if (!a.data.origin && !b.data.origin && !c.data.origin) return y;

  // Save no more than the derivatives that are asked for need.
  const bool by_result = which == formula::exp || which == formula::sqrt ||
                         which == formula::tanh || which == formula::sigmoid ||
                         which == formula::relu;
  const bool by_inputs =
      !by_result && which != formula::copy && which != formula::add && which != formula::subtract;
  const bool linear_in_a = which == formula::multiply || which == formula::divide;
  return record(
      name, y, {which == formula::select ? nullptr : a.data.origin, b.data.origin, c.data.origin},
      [which, first = saved_term(a, by_inputs && (!linear_in_a || b.data.tracked())),
       second = saved_term(b, by_inputs && which != formula::select &&
                                  (which != formula::multiply || a.data.tracked())),
       third = saved_term(c, false),
       result = saved(by_result ? y : array{})](const array& gradient, gradient_sink& inputs) {
        for (std::size_t i = 0; i < 3; ++i) {
          if (!inputs.wants(i)) continue;
          // A gradient that is then summed would overflow f16 term by term.
          const bool widen = inputs.extents(i) != gradient.extents && which != formula::add;
          const array g = widen ? as_type(gradient, dtype::f32) : gradient;
          inputs.add(
              i, sum_to(derivative(which, i, g, first, second, third, *result), inputs.extents(i)));
        }
      });
}

/// The typed entry: the result holds `T`, on the operands' device.
template <class T, class... A>
tensor<T, common_device<A...>> apply_formula(const char* name, formula which,
                                             const A&... operands) {
  return access::make<T, common_device<A...>>(elementwise(name, which, dtype_of<T>, operands...));
}

}  // namespace berth::detail
