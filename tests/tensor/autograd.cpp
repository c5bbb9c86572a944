#include <berth/berth.hpp>

#include <thread>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using numbers = std::vector<double>;

DEVICE_TEST("gradients add up over uses and over calls, until they are zeroed") {
  const auto x = trainable(from_vector<float, D>({1, 2}));
  CHECK(values_of(x.grad()) == numbers{0, 0});
  const auto square = x * x;
  backward(sum(square + square + x));
  const auto first = x.grad();
  backward(sum(x));
  CHECK(values_of(first) == numbers{5, 9});
  CHECK(values_of(x.grad()) == numbers{6, 10});
  x.zero_grad();
  CHECK(values_of(x.grad()) == numbers{0, 0});
}

DEVICE_TEST("leaves that receive one gradient do not share it") {
  const auto a = trainable(zeros<float, D>({2}));
  const auto b = trainable(zeros<float, D>({2}));
  const auto given = ones<float, D>({2});
  backward(a + b, given);
  backward(a + a, given);
  CHECK(values_of(a.grad()) == numbers{3, 3});
  CHECK(values_of(b.grad()) == numbers{1, 1});
  CHECK(values_of(given) == numbers{1, 1});
}

DEVICE_TEST("small gradients are not lost over many micro-batches") {
  // In bf16, 1 + 2^-12 is 1.
  const auto weight = trainable(ones<bf16, D>({1, 1}));
  static_assert(std::same_as<decltype(weight.grad()), tensor<float, D>>);
  const auto small = full<bf16, D>({1, 1}, 0x1p-12F);
  backward(sum(weight));
  for (int batch = 0; batch < 128; ++batch) {
    backward(weight * small);
    backward(matmul_transposed(small, weight));
    backward(transfer<Other>(weight) * 0x1p-12F);
  }
  CHECK(to_scalar(weight.grad()) == 1 + 3 * 128 * 0x1p-12F);
}

DEVICE_TEST("a float tensor's gradients add up in float, also after one from a cast") {
  const auto x = trainable(ones<float, D>({}));
  const auto inner = x * 2;
  const auto small = inner * 0x1p-12F;
  backward(small + cast<float>(cast<bf16>(inner)));
  CHECK(to_scalar(x.grad()) == 2 + 0x1p-11F);
}

DEVICE_TEST("a bf16 tensor's gradients keep its range, also after one from a cast to f16") {
  const auto x = trainable(ones<bf16, D>({}));
  const auto inner = x * 2;
  const auto large = cast<float>(inner) * 0x1p20F;
  backward(large + cast<float>(cast<f16>(inner)));
  CHECK(to_scalar(x.grad()) == 0x1p21F);
}

DEVICE_TEST("a broadcast f16 leaf's gradient may exceed the range of f16") {
  const auto scale = trainable(ones<f16, D>({}));
  backward(scale * full<f16, D>({4}, 1024), full<f16, D>({4}, 1024));
  CHECK(to_scalar(scale.grad()) == 0x1p22F);
}

DEVICE_TEST("detach and no_grad stop the recording") {
  const auto x = trainable(full<float, D>({}, 3));
  backward(x * detach(x));
  CHECK(to_scalar(x.grad()) == 3);
  CHECK(detach(x).data() == x.data());
  {
    const no_grad off;
    {
      const no_grad nested;
    }
    CHECK_FALSE((x * x).requires_grad());
    CHECK_FALSE(transfer<Other>(x).requires_grad());
    std::thread([&] { CHECK((x * x).requires_grad()); }).join();
  }
  CHECK((x * x).requires_grad());
}

DEVICE_TEST("backward stops at a boundary, and goes on from there later") {
  const auto first = trainable(full<float, D>({2}, 2));
  const auto second = trainable(full<float, Other>({2}, 5));
  const auto hidden = first * first;
  const auto loss = sum(transfer<Other>(hidden) * second);
  const tensor<float, D> arrived = backward(loss, until(hidden));
  CHECK(values_of(arrived) == numbers{5, 5});
  CHECK(values_of(second.grad()) == numbers{4, 4});
  CHECK(values_of(first.grad()) == numbers{0, 0});
  backward(hidden, arrived);
  CHECK(values_of(first.grad()) == numbers{20, 20});

  first.zero_grad();
  const auto given = from_vector<float, D>({1, 2});
  CHECK(values_of(backward(first * 3, given, until(first))) == numbers{3, 6});
  CHECK(values_of(first.grad()) == numbers{0, 0});
  CHECK(values_of(backward(sum(second), until(first))) == numbers{0, 0});
}

DEVICE_TEST("a custom op's backward gives each input its gradient") {
  using X = const tensor<float, D>&;
  const auto a = trainable(random_normal<float, D>({5}, 1));
  const auto b = trainable(random_normal<float, D>({5}, 2));
  const auto scaled_square = [&](float slope) {
    return custom_op([](X x, X y) { return x * x * y; },
                     [slope](X g, X x, X y) { return std::pair(g * x * y * slope, g * x * x); }, a,
                     b);
  };
  CHECK(gradient_error([&] { return scaled_square(2); }, a, b) < 1e-4);
  CHECK(gradient_error([&] { return scaled_square(2.1F); }, a, b) > 0.04);

  a.zero_grad();
  const auto same = [](X x) { return x; };
  backward(sum(custom_op(same, [](X, X) { return tensor<float, D>(); }, a)));
  CHECK(values_of(a.grad()) == numbers(5, 0));
  const auto y = custom_op(same, [](X g, X) { return sum(g); }, a);
  check_mentions(message_of<usage_error>([&] { backward(sum(y)); }), {"custom_op", "[]", "[5]"});
  CHECK((a * a).requires_grad());
}

DEVICE_TEST("backward frees what the forward pass saved, which is no more than it needs") {
  const auto x = trainable(ones<float, D>({1000}));
  const std::size_t before = memory_usage<D>().in_use;
  const auto loss = sum(exp((x + 1) * 2 - 3));
  CHECK(memory_usage<D>().in_use - before == 4000 + 4);
  backward(loss);
  x.zero_grad();
  CHECK(memory_usage<D>().in_use - before == 4);
}

DEVICE_TEST("a misused backward says what to do") {
  const auto x = trainable(ones<float, D>({2}));
  check_usage_error([&] { backward(x * 2); }, {"backward", "[2]", "one element"});
  check_usage_error([&] { backward(sum(detach(x))); }, {"nothing trainable"});
  check_usage_error([&] { backward(x * 2, ones<float, D>({3})); }, {"[3]", "[2]"});
  check_usage_error([&] { backward(sum(x), until(detach(x))); }, {"boundary", "trainable"});
  check_usage_error([&] { (x * 2).grad(); }, {"leaf", "multiply"});
  check_usage_error([&] { detach(x).grad(); }, {"trainable"});
  const auto loss = sum(x * x);
  backward(loss);
  check_usage_error([&] { backward(loss); }, {"already"});
  const auto stale = sum(x * x);
  transfer(zeros<float, Other>({2}), x);
  check_usage_error([&] { backward(stale); }, {"overwritten"});
  CHECK(values_of(x.grad()) == numbers{2, 2});
}

TEST_CASE("a very long graph is walked and dropped without recursion") {
  const auto x = trainable(ones<float, cpu<0>>({1}));
  for (const bool walk : {false, true}) {
    auto y = x;
    for (int link = 0; link < 50'000; ++link) y = transpose(y, 0, 0);
    if (walk) backward(y);
  }
  CHECK(to_scalar(x.grad()) == 1);
}
