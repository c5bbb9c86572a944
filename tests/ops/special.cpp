// Rounding, the special functions, powers and the mean squared error.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;

DEVICE_TEST("the special functions and their gradients agree with float64") {
  const auto check_type = []<class T>(T) {
    const auto check = [](tensor<T, D> (*op)(const tensor<T, D>&), double (*f)(double), float low) {
      check_operation<T, D>([op](const auto& a, const auto&) { return op(a); },
                            [f](const plain& a, const plain&) {
                              return tabulate(a.extents, [&](std::int64_t at) {
                                return f(a.broadcast_at(a.extents, at));
                              });
                            },
                            {3, 19}, {}, low);
    };
    check(log1p<T, D>, [](double x) { return std::log1p(x); }, -0.5F);
    check(erf<T, D>, [](double x) { return std::erf(x); }, -2);
    check(softplus<T, D>, [](double x) { return std::log1p(std::exp(x)); }, -2);
    check(log_sigmoid<T, D>, [](double x) { return -std::log1p(std::exp(-x)); }, -2);
    check_operation<T, D>([](const auto& a, const auto& b) { return pow(a, b); },
                          [](const plain& a, const plain& b) {
                            return tabulate(a.extents, [&](std::int64_t at) {
                              return std::pow(a.broadcast_at(a.extents, at),
                                              b.broadcast_at(a.extents, at));
                            });
                          },
                          {3, 19}, {19}, 0.25F);
  };
  check_type(float{});
  check_type(bf16{});
}

DEVICE_TEST("the special functions keep their relative accuracy in the tails") {
  const auto check = [](const tensor<float, D>& y, const numbers& want, double tolerance = 1e-6) {
    const numbers got = values_of(y);
    for (std::size_t i = 0; i < want.size(); ++i) CHECK(std::abs(got[i] / want[i] - 1) < tolerance);
  };
  const auto far = from_vector<float, D>({-60, -20, 200});
  check(softplus(far), {std::exp(-60.0), std::log1p(std::exp(-20.0)), 200});
  check(log_sigmoid(-far), {-std::exp(-60.0), -std::log1p(std::exp(-20.0)), -200});
  check(log1p(full<float, D>({1}, 0x1p-40F)), {0x1p-40});
  const auto x = (arange<float, D>(128) - 96.5F) / 8;
  numbers exact = values_of(x);
  for (double& each : exact) each *= std::erfc(-each / std::sqrt(2.0)) / 2;
  check(gelu(x), exact, 2e-5);  // the square of x is rounded
}

DEVICE_TEST("floor and round are the standard library's, and have no gradient") {
  const std::vector<float> values{-2.5F, -1.5F, -0.3F,      0.49999997F, 0.5F,      1.5F,
                                  2.5F,  7,     8388607.5F, 1e30F,       -HUGE_VALF};
  const auto x = trainable(from_vector<float, D>(values));
  const auto floors = to_vector(floor(x)), nearest = to_vector(round(x));
  for (std::size_t i = 0; i < values.size(); ++i) {
    CHECK(floors[i] == std::floor(values[i]));
    CHECK(nearest[i] == std::nearbyint(values[i]));
  }
  backward(sum(floor(x) + round(x)));
  CHECK(values_of(x.grad()) == numbers(values.size()));
  CHECK(values_of(isnan(floor(x - x))) == numbers{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1});
}

DEVICE_TEST("a power of 0 has PyTorch's gradients, and its base may be a number") {
  const auto base = trainable(from_vector<float, D>({0, 0, -2}));
  const auto exponent = trainable(from_vector<float, D>({0, 2, 3}));
  CHECK(values_of(pow(base, exponent)) == numbers{1, 0, -8});
  backward(sum(slice(pow(base, exponent), 0, 0, 2)));
  CHECK(values_of(slice(base.grad(), 0, 0, 2)) == numbers{0, 0});
  CHECK(values_of(slice(exponent.grad(), 0, 0, 2)) == numbers{0, 0});
  CHECK(values_of(pow(2, exponent)) == numbers{1, 4, 8});
}

DEVICE_TEST("mse_loss is in float, and refuses a target that would broadcast") {
  const auto x = trainable(from_vector<f16, D>(std::vector<float>{1, 2, 300, 4}, {2, 2}));
  const auto target = from_vector<float, D>({1, 0, 0, 5}, {2, 2});
  CHECK(values_of(mse_loss(x, target, reduction::none)) == numbers{0, 4, 90000, 1});
  CHECK(to_scalar(mse_loss(x, target, reduction::sum)) == 90005);
  backward(mse_loss(x, target));
  CHECK(values_of(x.grad()) == numbers{0, 1, 150, -0.5});
  check_usage_error([&] { mse_loss(x, target[0]); }, {"mse_loss", "[2, 2]", "[2]"});
}

DEVICE_TEST("detect_nan names the first operation that gives a NaN, forward or backward") {
  const auto x = trainable(from_vector<float, D>({0, 4}));
  CHECK(std::isnan(to_scalar(sum(exp(log(x - 1))))));
  const detect_nan on;
  check_mentions(message_of([&] { exp(log(x - 1)); }), {"'log' gave a NaN", device_name<D>()});
  const auto y = sum(sqrt(x) * 0);
  check_mentions(message_of([&] { backward(y); }), {"backward pass of 'sqrt'"});
  x.zero_grad();
  const auto z = recompute([](const tensor<float, D>& a) { return exp(a); }, x);
  CHECK_NOTHROW(backward(sum(z)));
  const detect_nan off(false);
  CHECK_NOTHROW(log(x - 1));
}
