// The formula of every element-wise operation, and of its derivative.
#pragma once

#include <berth/detail/math/pack.hpp>
#include <berth/detail/math/scalar.hpp>

#include <type_traits>

namespace berth::detail {

/// Operands are a, b and c. In a `_gradient`, a is the gradient of the result.
enum class formula : std::uint8_t {
  // Exact for integers too.
  copy,
  add,
  subtract,
  multiply,
  minimum,
  maximum,
  less,
  less_equal,
  equal,
  not_equal,
  select,  // a ? b : c
  clamp,   // a into [b, c]
  absolute,
  // Floating point only.
  divide,
  power,
  exp,
  log,
  sqrt,
  rsqrt,
  tanh,
  sigmoid,
  relu,
  silu,
  gelu,
  gelu_tanh,
  swiglu,              // silu(a) * b
  shifted_exp,         // exp(a - b) * c
  divisor_gradient,    // of b / c
  smaller_gradient,    // of minimum(b, c) by b; a tie shares it
  absolute_gradient,   // b is the input
  sqrt_gradient,       // b is the result
  rsqrt_gradient,      // b is the result
  tanh_gradient,       // b is the result
  sigmoid_gradient,    // b is the result
  relu_gradient,       // b is the result
  gelu_gradient,       // b is the input
  gelu_tanh_gradient,  // b is the input
  swiglu_gradient,     // of silu(b) * c by b
};

enum class reducer : std::uint8_t { sum, minimum, maximum };

// Integers wrap around rather than overflow.
template <class V>
using wrapping = std::conditional_t<std::is_integral_v<V>, u64, V>;

struct add_wrapping {
  template <class V>
  BERTH_HOST_DEVICE V operator()(V a, V b) const {
    return V(wrapping<V>(a) + wrapping<V>(b));
  }
};

// As in PyTorch, NaN propagates.
template <class V>
BERTH_HOST_DEVICE V minimum_of(V a, V b) {
  return pick(a != a, a, pick(a < b, a, b));
}
template <class V>
BERTH_HOST_DEVICE V maximum_of(V a, V b) {
  return pick(a != a, a, pick(a > b, a, b));
}

BERTH_HOST_DEVICE inline float gated_by_silu(float gate, float up) {
  return gate * logistic(gate) * up;
}

/// The activation x * share(x), where share(x) = sigmoid(linear * x + cubic * x^3): SiLU by
/// default.
struct gate_curve {
  float linear = 1, cubic = 0;

  /// GELU's tanh approximation. As a sigmoid, (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2
  /// does not cancel.
  BERTH_HOST_DEVICE static gate_curve gelu_tanh() { return {1.59576912F, 0.07135482F}; }

  BERTH_HOST_DEVICE float share(float x) const { return logistic(x * (linear + cubic * x * x)); }

  /// The share's derivative, divided by the share.
  BERTH_HOST_DEVICE float growth(float x, float its_share) const {
    return (1 - its_share) * (linear + 3 * cubic * x * x);
  }

  /// The activation's derivative.
  BERTH_HOST_DEVICE float slope(float x, float its_share) const {
    return its_share * (1 + x * growth(x, its_share));
  }
  BERTH_HOST_DEVICE float slope(float x) const { return slope(x, share(x)); }
};

BERTH_HOST_DEVICE inline float gelu_slope(float x) {
  return normal_cdf(x) + x * 0.39894228F * exponential(-0.5F * x * x);
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> evaluate_floating(formula which, const pack<float, Width>& a,
                                                       const pack<float, Width>& b,
                                                       const pack<float, Width>& c) {
  switch (which) {
    case formula::divide: return each([](float x, float y) { return x / y; }, a, b);
    case formula::power: return each([](float x, float y) { return powf(x, y); }, a, b);
    case formula::exp: return each([](float x) { return exponential(x); }, a);
    case formula::log: return each([](float x) { return logf(x); }, a);
    case formula::sqrt: return each([](float x) { return sqrtf(x); }, a);
    case formula::rsqrt: return each([](float x) { return inverse_root(x); }, a);
    case formula::tanh: return each([](float x) { return hyperbolic_tangent(x); }, a);
    case formula::sigmoid: return each([](float x) { return logistic(x); }, a);
    case formula::relu: return each([](float x) { return pick(x < 0, 0.0F, x); }, a);
    case formula::gelu: return each([](float x) { return x * normal_cdf(x); }, a);
    case formula::gelu_tanh:
      return each([](float x) { return x * gate_curve::gelu_tanh().share(x); }, a);
    case formula::silu: return each([](float x) { return x * logistic(x); }, a);
    case formula::swiglu: return each([](float x, float y) { return gated_by_silu(x, y); }, a, b);
    case formula::shifted_exp:
      return each([](float x, float y, float z) { return exponential(x - y) * z; }, a, b, c);
    case formula::divisor_gradient:
      return each([](float g, float x, float y) { return -g * (x / y) / y; }, a, b, c);
    case formula::smaller_gradient:
      return each(
          [](float g, float x, float y) { return pick(x > y, 0.0F, pick(x == y, g / 2, g)); }, a, b,
          c);
    case formula::absolute_gradient:
      return each([](float g, float x) { return pick(x == 0, 0.0F, pick(x < 0, -g, g)); }, a, b);
    case formula::sqrt_gradient: return each([](float g, float y) { return g / (2 * y); }, a, b);
    case formula::rsqrt_gradient:
      return each([](float g, float y) { return -0.5F * g * (y * y * y); }, a, b);
    case formula::tanh_gradient:
      return each([](float g, float y) { return g * (1 - y * y); }, a, b);
    case formula::sigmoid_gradient:
      return each([](float g, float y) { return g * y * (1 - y); }, a, b);
    case formula::relu_gradient:
      return each([](float g, float y) { return pick(y <= 0, 0.0F, g); }, a, b);
    case formula::gelu_gradient:
      return each([](float g, float x) { return g * gelu_slope(x); }, a, b);
    case formula::gelu_tanh_gradient:
      return each([](float g, float x) { return g * gate_curve::gelu_tanh().slope(x); }, a, b);
    default:
      return each([](float g, float x, float y) { return g * y * gate_curve{}.slope(x); }, a, b, c);
  }
}

/// `V` is float or i64.
template <class V, int Width>
BERTH_HOST_DEVICE pack<V, Width> evaluate(formula which, const pack<V, Width>& a,
                                          const pack<V, Width>& b, const pack<V, Width>& c) {
  using W = wrapping<V>;
  switch (which) {
    case formula::copy: return a;
    case formula::add: return each([](V x, V y) { return V(W(x) + W(y)); }, a, b);
    case formula::subtract: return each([](V x, V y) { return V(W(x) - W(y)); }, a, b);
    case formula::multiply: return each([](V x, V y) { return V(W(x) * W(y)); }, a, b);
    case formula::minimum: return each([](V x, V y) { return minimum_of(x, y); }, a, b);
    case formula::maximum: return each([](V x, V y) { return maximum_of(x, y); }, a, b);
    case formula::less: return each([](V x, V y) { return pick(x < y, V{1}, V{0}); }, a, b);
    case formula::less_equal: return each([](V x, V y) { return pick(x <= y, V{1}, V{0}); }, a, b);
    case formula::equal: return each([](V x, V y) { return pick(x == y, V{1}, V{0}); }, a, b);
    case formula::not_equal: return each([](V x, V y) { return pick(x != y, V{1}, V{0}); }, a, b);
    case formula::select: return each([](V x, V y, V z) { return pick(x != 0, y, z); }, a, b, c);
    case formula::clamp:
      return each([](V x, V y, V z) { return minimum_of(maximum_of(x, y), z); }, a, b, c);
    case formula::absolute: return each([](V x) { return pick(x <= 0, V(W{0} - W(x)), x); }, a);
    default:
      if constexpr (std::is_same_v<V, float>)
        return evaluate_floating(which, a, b, c);
      else
        return a;
  }
}

}  // namespace berth::detail
