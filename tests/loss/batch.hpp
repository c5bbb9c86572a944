// A seeded batch that lives on a device.
#pragma once

#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>

#include "harness.hpp"

namespace testing::losses {

using namespace berth;
using std::int64_t;

/// Logits of deviation 3, with every fourth label ignored.
template <class T, class D>
struct batch {
  tensor<T, D> hidden, weight;
  tensor<int64_t, D> labels;

  explicit batch(int64_t rows = 12, int64_t vocabulary = 300, int64_t depth = 8)
      : hidden(trainable(random_normal<T, D>({rows, depth}, 1))),
        weight(trainable(random_normal<T, D>({vocabulary, depth}, 2, 0,
                                             3 / std::sqrt(static_cast<float>(depth))))) {
    std::vector<int64_t> values;
    values.reserve(static_cast<std::size_t>(rows));
    for (int64_t row = 0; row < rows; ++row)
      values.push_back(row % 4 == 1 ? -100 : vocabulary - 1 - row * 7919 % vocabulary);
    labels = from_vector<int64_t, D>(values);
  }

  tensor<T, D> logits() const { return matmul(hidden, transpose(weight)); }
  tensor<float, D> fused(const loss_options<D>& options = {}) const {
    return linear_cross_entropy(hidden, weight, labels, options);
  }

  /// Both gradients in one vector. Forgets them.
  numbers take_gradients(double divisor = 1) const {
    numbers out = numbers_of(hidden.grad(), divisor);
    for (const double x : numbers_of(weight.grad(), divisor)) out.push_back(x);
    hidden.zero_grad();
    weight.zero_grad();
    return out;
  }
};

}  // namespace testing::losses
