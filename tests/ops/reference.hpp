// Compares an operation, and its gradients, with a plain function of doubles.
#pragma once

#include <berth/berth.hpp>

#include <functional>
#include <vector>

#include "support/gradient.hpp"

namespace testing::operations {

using numbers = std::vector<double>;

/// A row-major array on the host.
struct plain {
  berth::shape extents;
  numbers values;

  /// The element that broadcasting puts at position `at` of the shape `wide`.
  double broadcast_at(const berth::shape& wide, std::int64_t at) const {
    std::int64_t index = 0;
    std::int64_t step = 1;
    for (int axis = -1; axis >= -extents.rank(); --axis) {
      index += at % wide[axis] % extents[axis] * step;
      at /= wide[axis];
      step *= extents[axis];
    }
    return values[static_cast<std::size_t>(index)];
  }
};

/// An array whose element `at` is `f(at)`.
inline plain tabulate(const berth::shape& extents, const std::function<double(std::int64_t)>& f) {
  plain out{extents, {}};
  for (std::int64_t at = 0; at < extents.elements(); ++at) out.values.push_back(f(at));
  return out;
}

using reference = std::function<plain(const plain&, const plain&)>;

/// The gradient of `weights` . `f` by one of its inputs, from central differences.
inline numbers differences(const reference& f, std::array<plain, 2> inputs, std::size_t which,
                           const numbers& weights) {
  constexpr double step = 1e-6;
  numbers gradient;
  for (double& value : inputs[which].values) {
    const double before = value;
    value = before + step;
    const numbers above = f(inputs[0], inputs[1]).values;
    value = before - step;
    const numbers below = f(inputs[0], inputs[1]).values;
    value = before;
    double sum = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) sum += weights[i] * (above[i] - below[i]);
    gradient.push_back(sum / (2 * step));
  }
  return gradient;
}

enum class layout : std::uint8_t { dense, transposed, misaligned, gapped };
inline constexpr std::array layouts{layout::dense, layout::transposed, layout::misaligned,
                                    layout::gapped};

/// The same values at other addresses. Gradients flow back to `x`.
template <class T, class D>
berth::tensor<T, D> laid_out(const berth::tensor<T, D>& x, layout how) {
  if (how == layout::misaligned) {
    const auto padded = concatenate(berth::ones<T, D>({1}), reshape(x, {x.size()}));
    return reshape(slice(padded, 0, 1, x.size() + 1), x.shape());
  }
  if (how == layout::dense || x.rank() == 0) return x;
  if (how == layout::transposed) return transpose(clone(transpose(x, 0, -1)), 0, -1);
  return slice(concatenate(x, berth::ones<T, D>(x.shape()), -1), -1, 0, x.shape()[-1]);
}

/// Twice the largest relative error of one rounding to `T`; for float, room for a few dozen.
template <class T>
inline constexpr double tolerance = std::same_as<T, float>         ? 2e-6
                                    : std::same_as<T, berth::bf16> ? 0x1p-7
                                                                   : 0x1p-10;

template <class T, class D>
using operation =
    std::function<berth::tensor<T, D>(const berth::tensor<T, D>&, const berth::tensor<T, D>&)>;

/// Checks `op(a, b)` and both gradients in every layout, on values between `low` and 2. An
/// operation on one tensor ignores `b`.
template <class T, class D>
void check_operation(const operation<T, D>& op, const reference& expected,
                     const berth::shape& a_shape, const berth::shape& b_shape = {},
                     float low = -2) {
  INFO(std::string(to_string(berth::dtype_of<T>)), to_string(a_shape), to_string(b_shape));
  const auto a = trainable(berth::random_uniform<T, D>(a_shape, 1, low, 2));
  const auto b = trainable(berth::random_uniform<T, D>(b_shape, 2, low, 2));
  const std::array inputs{plain{a_shape, values_of(a)}, plain{b_shape, values_of(b)}};
  const plain want = expected(inputs[0], inputs[1]);
  const auto weights = berth::random_uniform<T, D>(want.extents, 3, 0.25F, 2);
  const numbers a_gradient = differences(expected, inputs, 0, values_of(weights));
  const numbers b_gradient = differences(expected, inputs, 1, values_of(weights));
  for (const layout how : layouts) {
    INFO("layout ", static_cast<int>(how));
    const auto y = op(laid_out(a, how), laid_out(b, how));
    REQUIRE(to_string(y.shape()) == to_string(want.extents));
    CHECK(relative_error(values_of(y), want.values) < tolerance<T>);
    backward(y, laid_out(weights, how));
    // A gradient is rounded at the saved result, at the product and at each view on its way.
    CHECK(relative_error(values_of(a.grad()), a_gradient) < 2 * tolerance<T>);
    CHECK(relative_error(values_of(b.grad()), b_gradient) < 2 * tolerance<T>);
    a.zero_grad();
    b.zero_grad();
  }
}

/// Calls `f` with a value of each floating-point type.
template <class F>
void for_floating_types(F f) {
  f(float{});
  f(berth::bf16{});
  f(berth::f16{});
}

}  // namespace testing::operations
