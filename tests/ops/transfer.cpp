#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;

namespace {

template <class D>
struct targets {
  BOOST_HANA_DEFINE_STRUCT(targets, (tensor<std::int64_t, D>, labels),
                           (std::optional<tensor<float, D>>, weights));
};

template <class T, class D>
struct example_batch {
  BOOST_HANA_DEFINE_STRUCT(example_batch, (std::vector<tensor<T, D>>, inputs), (targets<D>, wanted),
                           (tensor<T, D>, unset), (std::string, name));
};

}  // namespace

DEVICE_TEST("transfer copies any layout to another device, and is free on the same one") {
  const auto x = random_normal<bf16, D>({5, 7}, 1);
  for (const layout how : layouts) {
    const tensor<bf16, Other> moved = transfer<Other>(laid_out(x, how));
    CHECK(moved.shape() == x.shape());
    CHECK(values_of(moved) == values_of(x));
  }
  CHECK(transfer<D>(x).data() == x.data());
  CHECK(transfer<Other>(zeros<bool, D>({0, 2})).shape() == shape{0, 2});
  CHECK(values_of(transfer<D>(transfer<cpu<1>>(transpose(x)))) == values_of(transpose(x)));
}

DEVICE_TEST("a gradient returns to the device its tensor came from") {
  const auto x = trainable(random_normal<float, D>({3, 4}, 1));
  const auto w = trainable(random_normal<float, Other>({4, 4}, 2));
  const auto bias = trainable(random_normal<float, cpu<0>>({3}, 3));
  static_assert(std::same_as<decltype(w.grad()), tensor<float, Other>>);
  // x is used at both ends, as a tied embedding is.
  const auto there_and_back = [&] {
    const auto hidden = tanh(matmul(transfer<Other>(x), w));
    return matmul_transposed(transfer<D>(hidden), x) + transfer<D>(bias);
  };
  CHECK(gradient_error(there_and_back, x, w, bias) < 1e-3);
}

DEVICE_TEST("transfer moves a Hana struct whole") {
  const auto x = trainable(arange<float, D>(3));
  const example_batch<float, D> batch{{x, x * 2}, {arange<std::int64_t, D>(2), {}}, {}, "first"};
  const example_batch<float, Other> moved = transfer<Other>(batch);
  CHECK(values_of(moved.inputs.at(1)) == numbers{0, 2, 4});
  CHECK(values_of(moved.wanted.labels) == numbers{0, 1});
  CHECK_FALSE(moved.wanted.weights.has_value());
  CHECK_FALSE(moved.unset.has_value());
  CHECK(moved.name == "first");
  backward(sum(moved.inputs[0] + moved.inputs[1]));
  CHECK(values_of(x.grad()) == numbers{3, 3, 3});
  CHECK(values_of(transfer<Other>(std::optional(x)).value()) == numbers{0, 1, 2});
}

DEVICE_TEST("transfer writes into an existing tensor or a part of one") {
  const auto into = zeros<float, Other>({2, 3});
  const float* address = into.data();
  transfer(reshape(arange<float, D>(6), {2, 3}), into);
  transfer(full<float, D>({2, 1}, 9), slice(into, 1, 1, 2));
  transfer(full<float, cpu<0>>({1, 1}, 7), slice(slice(into, 0, 1, 2), 1, 2, 3));
  CHECK(values_of(into) == numbers{0, 9, 2, 3, 9, 7});
  CHECK(into.data() == address);

  const auto line = arange<float, D>(5);
  transfer(slice(line, 0, 0, 4), slice(line, 0, 1, 5));
  CHECK(values_of(line) == numbers{0, 0, 1, 2, 3});
}

DEVICE_TEST("transfer refuses a destination that it cannot fill") {
  const auto x = ones<float, D>({2});
  const auto into = zeros<float, Other>({2});
  check_mentions(message_of<usage_error>([&] { transfer(x, zeros<float, Other>({3})); }),
                 {"transfer", "[2]", "[3]"});
  check_mentions(message_of<usage_error>([&] { transfer(x, expand(slice(into, 0, 0, 1), {2})); }),
                 {"repeats"});
  check_mentions(message_of<usage_error>([&] { transfer(trainable(x), into); }), {"detach"});
  check_mentions(message_of<usage_error>([&] { transfer(x, trainable(into) * 2); }), {"graph"});
  CHECK(values_of(into) == numbers{0, 0});
}

DEVICE_TEST("copies stay in order while the host runs far ahead") {
  // Sources are dropped or overwritten right after each copy is queued, and one buffer is reused.
  constexpr int rounds = 100;
  const shape extents{5000};
  const auto source = zeros<float, D>(extents);
  const auto mailbox = zeros<float, Other>(extents);
  auto total = zeros<float, Other>(extents);
  auto token = zeros<float, D>(extents);
  for (int round = 1; round <= rounds; ++round) {
    transfer(full<float, D>(extents, static_cast<float>(round)), source);
    transfer(source, mailbox);
    total += mailbox;
    token = transfer<D>(transfer<Other>(token + 1) + 1);
    transfer<Other>(full<float, D>(extents, -1));  // nobody reads this one
  }
  CHECK(values_of(total) == numbers(5000, rounds * (rounds + 1) / 2.0));
  CHECK(values_of(token) == numbers(5000, 2 * rounds));
}
