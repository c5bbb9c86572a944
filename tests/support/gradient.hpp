// Checks `backward` against central differences.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <functional>
#include <vector>

#include "support/test.hpp"

namespace testing {

/// The elements of an array of any type, on any device.
inline std::vector<double> values_of(const berth::detail::array& x) {
  std::vector<float> values(static_cast<std::size_t>(x.elements()));
  berth::detail::download(values.data(), berth::detail::as_type(x, berth::dtype::f32));
  return doubles(values);
}

template <class T, class D>
std::vector<double> values_of(const berth::tensor<T, D>& x) {
  return values_of(berth::detail::access::of(x).value);
}

inline double erased_gradient_error(const std::function<berth::detail::variable()>& f,
                                    const std::vector<berth::detail::variable>& leaves) {
  using namespace berth::detail;
  constexpr float step = 0x1p-7F;
  constexpr std::size_t most_probes = 48;

  for (const variable& leaf : leaves) leaf.origin->gradient = {};
  const variable y = f();
  const array direction =
      random_array(y.value.place(), y.value.type, y.value.extents, 99, true, 0, 1);
  const std::vector<double> weights = values_of(direction);
  start_backward(y, direction);

  const berth::no_grad off;
  double worst = 0;
  for (const variable& leaf : leaves) {
    const std::vector<double> values = values_of(leaf.value);
    const std::vector<double> gradient = values_of(gradient_of(leaf));
    std::vector<double> got;
    std::vector<double> want;
    // An odd stride does not keep hitting the same column.
    for (std::size_t i = 0; i < values.size(); i += values.size() / most_probes | 1) {
      const array element = sliced(reshaped(leaf.value, {values.size()}), 0, i64(i), 1);
      double difference = 0;
      for (const float sign : {1.0F, -1.0F}) {
        map_into(element, formula::copy, values[i] + sign * step);
        const std::vector<double> moved = values_of(f().value);
        for (std::size_t j = 0; j < moved.size(); ++j) difference += sign * weights[j] * moved[j];
      }
      map_into(element, formula::copy, values[i]);
      got.push_back(gradient[i]);
      want.push_back(difference / (2 * step));
    }
    worst = std::max(worst, relative_error(got, want));
  }
  return worst;
}

/// How far the gradients of `f()`, a float tensor of any shape, are from central differences: the
/// largest relative error of any leaf. A smooth `f` on values near 1 stays below 1e-3. The leaves
/// are trainable tensors that `f` reads. Each is nudged in place, at about 48 elements.
///
///   CHECK(gradient_error([&] { return layer(x); }, x, layer.weight) < 1e-3);
template <class F, class... D>
double gradient_error(F f, const berth::tensor<float, D>&... leaves) {
  using berth::detail::access;
  return erased_gradient_error([&] { return access::take(f()); }, {access::of(leaves)...});
}

}  // namespace testing
