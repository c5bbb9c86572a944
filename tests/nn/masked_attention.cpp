// Attention with a key padding mask or a bias, against the same written with whole scores.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;

namespace {

/// Two sequences of 5 queries and 7 keys, with 4 heads over 2 KV heads.
template <class D>
struct masked_problem {
  using values = tensor<float, D>;
  values q = trainable(random_normal<float, D>({2, 5, 4, 8}, 1));
  values k = trainable(random_normal<float, D>({2, 7, 2, 8}, 2));
  values v = trainable(random_normal<float, D>({2, 7, 2, 8}, 3));

  values spelled_out(const values& bias, float softcap = 0) const {
    const auto heads = [](const values& x) {
      return transpose(index_select(x, 2, from_vector<int, D>({0, 0, 1, 1})), 1, 2);
    };
    values scores = matmul(transpose(q, 1, 2), transpose(heads(k))) / std::sqrt(8.0F);
    if (softcap != 0) scores = softcap * tanh(scores / softcap);
    return transpose(matmul(softmax(scores + bias), heads(v)), 1, 2);
  }

  /// The result, and then the gradients.
  numbers outcome(const values& y, const values& bias) const {
    backward(y, random_normal<float, D>(y.shape(), 4));
    numbers all = values_of(y);
    for (const values& leaf : {q, k, v, bias}) {
      if (!leaf.requires_grad()) continue;
      for (const double each : values_of(leaf.grad())) all.push_back(each);
      leaf.zero_grad();
    }
    return all;
  }
};

}  // namespace

DEVICE_TEST("an attention bias broadcasts, follows the softcap, and trains") {
  const masked_problem<D> given;
  for (const shape& extents :
       {shape{2, 4, 5, 7}, {4, 5, 7}, {5, 7}, {2, 1, 1, 7}, {4, 1, 7}, {5, 1}}) {
    INFO(to_string(extents));
    const auto bias = trainable(random_normal<float, D>(extents, 5));
    const auto y = scaled_dot_product_attention(given.q, given.k, given.v, bias, {.softcap = 2});
    const numbers got = given.outcome(y, bias);
    CHECK(relative_error(got, given.outcome(given.spelled_out(bias, 2), bias)) < 1e-5);
  }
  check_usage_error(
      [&] { scaled_dot_product_attention(given.q, given.k, given.v, zeros<float, D>({7, 5})); },
      {"[7, 5]"});
}

DEVICE_TEST("a key padding mask hides keys, also with a causal mask, and may hide all") {
  const masked_problem<D> given;
  const auto mask = from_vector<int, D>({0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0}, {2, 7}) != 0;
  const auto seen = reshape(mask, {2, 1, 1, 7}) & tril(ones<bool, D>({5, 7}), 2);
  const auto bias = where(seen, zeros<float, D>({}), -HUGE_VALF);
  const numbers want = given.outcome(given.spelled_out(bias), bias);
  const auto y = scaled_dot_product_attention(given.q, given.k, given.v, mask, {.causal = true});
  CHECK(relative_error(given.outcome(y, bias), want) < 1e-5);
  const auto half = scaled_dot_product_attention(cast<bf16>(given.q), cast<bf16>(given.k),
                                                 cast<bf16>(given.v), mask, {.causal = true});
  CHECK(relative_error(given.outcome(cast<float>(half), bias), want) < 2e-2);

  const auto none = scaled_dot_product_attention(given.q, given.k, given.v, zeros_like(mask));
  CHECK(given.outcome(none, bias) == numbers(want.size()));
  check_usage_error([&] { scaled_dot_product_attention(given.q, given.k, given.v, mask[0]); },
                    {"key padding mask", "[2, 7]"});
}

TEST_CASE("a mask holds over many blocks of queries") {
  using D = cpu<0>;
  const auto x = random_normal<float, D>({2, 1100, 2, 8}, 1);
  const auto mask = arange<int, D>(1100) < from_vector<int, D>({1100, 333}, {2, 1});
  const auto kept = slice(x[1], 0, 0, 333);
  CHECK(relative_error(values_of(scaled_dot_product_attention(x, x, x, mask)[1]),
                       values_of(scaled_dot_product_attention(x[1], kept, kept))) < 1e-5);
  const auto causal = triu(full<float, D>({1100, 1100}, -HUGE_VALF), 1);
  CHECK(relative_error(values_of(scaled_dot_product_attention(x, x, x, causal)),
                       values_of(causal_attention(x, x, x))) < 1e-5);
}
