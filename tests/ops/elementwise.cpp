#include <limits>

#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

template <class T, class D>
struct formula_case {
  std::string name;
  tensor<T, D> (*op)(const tensor<T, D>&, const tensor<T, D>&);
  double (*plainly)(double, double);
  float low = -2;

  void check(const shape& a_shape, const shape& b_shape, const shape& result) const {
    INFO(name);
    const auto expected = [&](const plain& a, const plain& b) {
      return tabulate(result, [&](int64_t at) {
        return plainly(a.broadcast_at(result, at), b.broadcast_at(result, at));
      });
    };
    check_operation<T, D>(op, expected, a_shape, b_shape, low);
  }
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

// An expression of the tensors a and b, the same of doubles, and optionally the lowest input.
#define FORMULA(on_tensors, on_doubles, ...)                                                      \
  formula_case<T, D> {                                                                            \
    #on_tensors,                                                                                  \
        [](const tensor<T, D>& a, [[maybe_unused]] const tensor<T, D>& b) { return on_tensors; }, \
        [](double a, [[maybe_unused]] double b) -> double { return on_doubles; }, __VA_ARGS__     \
  }

DEVICE_TEST("functions of one tensor and their gradients agree with doubles") {
  for_floating_types([]<class T>(T) {
    for (const auto& f : {
             FORMULA(-a, -a, -2),
             FORMULA(a + 3, a + 3, -2),
             FORMULA(0.5 - a, 0.5 - a, -2),
             FORMULA(a * 1.5F, a * 1.5, -2),
             FORMULA(a / 3, a / 3, -2),
             FORMULA(2 / a, 2 / a, 0.25F),
             FORMULA(abs(a), std::abs(a), -2),
             FORMULA(clamp(a, -0.7, 0.9), std::clamp(a, -0.7, 0.9), -2),
             FORMULA(minimum(a, 0.3), std::min(a, 0.3), -2),
             FORMULA(maximum(0.3, a), std::max(a, 0.3), -2),
             FORMULA(pow(a, 3), std::pow(a, 3), -2),
             FORMULA(pow(a, -0.5F), std::pow(a, -0.5), 0.25F),
             FORMULA(exp(a), std::exp(a), -2),
             FORMULA(log(a), std::log(a), 0.25F),
             FORMULA(rsqrt(a), 1 / std::sqrt(a), 0.25F),
             FORMULA(sin(a), std::sin(a), -2),
             FORMULA(cos(a), std::cos(a), -2),
             FORMULA(sqrt(a), std::sqrt(a), 0.25F),
             FORMULA(tanh(a), std::tanh(a), -2),
             FORMULA(sigmoid(a), logistic(a), -2),
             FORMULA(relu(a), std::max(a, 0.0), -2),
             FORMULA(silu(a), logistic(a) * a, -2),
             FORMULA(gelu(a), 0.5 * a * (1 + std::erf(a / std::sqrt(2))), -2),
             FORMULA(gelu_tanh(a),
                     a / 2 * (1 + std::tanh(0.7978845608 * (a + 0.044715 * a * a * a))), -2),
             FORMULA(cast<T>(cast<float>(a)), a, -2),
         }) {
      f.check({3, 19}, {}, {3, 19});
      f.check({0, 3}, {}, {0, 3});
    }
  });
}

DEVICE_TEST("functions of two tensors broadcast, and their gradients agree with doubles") {
  for_floating_types([]<class T>(T) {
    for (const auto& f : {
             FORMULA(a + b, a + b, -2),
             FORMULA(a - b, a - b, -2),
             FORMULA(b * a, b * a, -2),
             FORMULA(a / b, a / b, 0.25F),
             FORMULA(minimum(a, b), std::min(a, b), -2),
             FORMULA(maximum(a, b), std::max(a, b), -2),
             FORMULA(swiglu(a, b), logistic(a) * a * b, -2),
             FORMULA(where(a > 0.1, a, b), a > 0.1 ? a : b, -2),
         }) {
      f.check({3, 19}, {3, 19}, {3, 19});
      f.check({2, 1, 5}, {3, 1}, {2, 3, 5});
      f.check({2, 1, 2, 1, 2, 1}, {2, 1, 2, 1, 2}, {2, 2, 2, 2, 2, 2});
      f.check({7}, {}, {7});
      f.check({0, 3}, {1, 3}, {0, 3});
      f.check({2, 1}, {0}, {2, 0});
    }
  });
}

DEVICE_TEST("every element is reached, whatever the length and the alignment") {
  for (const int64_t length : {1, 7, 8, 63, 64, 65, 1023, 40'001}) {
    for (const int64_t offset : {0, 1, 3}) {
      const auto x = slice(arange<float, D>(length + offset), 0, offset, length + offset);
      const auto want = tabulate({length}, [&](int64_t i) { return double(2 * (i + offset) + 1); });
      CHECK(values_of(x + x + 1) == want.values);
    }
  }
}

DEVICE_TEST("exp, tanh and sigmoid keep their relative precision over their whole range") {
  const auto x = (arange<float, D>(1601) - 800) / 10;
  const auto worst = [](const tensor<float, D>& in, const tensor<float, D>& out, auto f) {
    const numbers inputs = values_of(in);
    const numbers got = values_of(out);
    double error = 0;
    for (std::size_t i = 0; i < got.size(); ++i)
      error = std::max(error, relative_error({got[i]}, {f(inputs[i])}));
    return error;
  };
  // A GPU's exponential scales its argument in float, which costs |x| * 2^-24.
  CHECK(worst(x, exp(x), [](double v) { return std::exp(v); }) < 1e-5);
  CHECK(worst(x, sigmoid(x), logistic) < 1e-5);
  for (const auto& in : {x, x / 100, x / 1e6})
    CHECK(worst(in, tanh(in), [](double v) { return std::tanh(v); }) < 1e-5);
}

DEVICE_TEST("infinities and NaNs behave as in IEEE arithmetic") {
  const auto ends = from_vector<float, D>({-infinity, -200, 200, infinity});
  CHECK(values_of(exp(ends)) == numbers{0, 0, infinity, infinity});
  CHECK(values_of(tanh(ends)) == numbers{-1, -1, 1, 1});
  CHECK(values_of(sigmoid(ends)) == numbers{0, 0, 1, 1});
  CHECK(values_of(log(zeros<float, D>({1}))) == numbers{-infinity});
  const auto bad = full<float, D>({}, not_a_number);
  const auto one = ones<float, D>({});
  for (const auto& y : {exp(bad), tanh(bad), sigmoid(bad), relu(bad), abs(bad), clamp(bad, 0, 1),
                        minimum(bad, one), minimum(one, bad), maximum(bad, one), maximum(one, bad)})
    CHECK(std::isnan(to_scalar(y)));
  CHECK(to_scalar(bad != bad));
  CHECK_FALSE(to_scalar((bad == bad) | (bad < one) | (bad >= one)));
}

DEVICE_TEST("gradients at kinks are PyTorch's") {
  const auto x = trainable(from_vector<float, D>({-1, 0, 1}));
  const auto slope = [&](const tensor<float, D>& y) {
    x.zero_grad();
    backward(sum(y));
    return values_of(x.grad());
  };
  CHECK(slope(relu(x)) == numbers{0, 0, 1});
  CHECK(slope(abs(x)) == numbers{-1, 0, 1});
  CHECK(slope(clamp(x, 0, 1)) == numbers{0, 1, 1});
  CHECK(slope(maximum(x, zeros<float, D>({3}))) == numbers{0, 0.5, 1});
  CHECK(slope(pow(x, 0)) == numbers{0, 0, 0});
}

DEVICE_TEST("comparisons give masks, which combine and choose") {
  using mask = std::vector<bool>;
  const auto a = from_vector<bf16, D>({1, 2, 3});
  const auto b = full<std::int32_t, D>({}, 2);
  CHECK(to_vector(a < b) == mask{true, false, false});
  CHECK(to_vector(a <= b) == mask{true, true, false});
  CHECK(to_vector(a > b) == mask{false, false, true});
  CHECK(to_vector(2 >= a) == mask{true, true, false});
  CHECK(to_vector(a == b) == mask{false, true, false});
  CHECK(to_vector(a != 2) == mask{true, false, true});
  CHECK(to_vector(!(a < b)) == mask{false, true, true});
  CHECK(to_vector((a > 1) & (a < 3)) == mask{false, true, false});
  CHECK(to_vector((a < 2) | (a > 2)) == mask{true, false, true});
  CHECK(to_vector(where(a < b, 7, -7)) == std::vector<int64_t>{7, -7, -7});
  CHECK(values_of(where(a < b, -infinity, a)) == numbers{-infinity, 2, 3});
}

DEVICE_TEST("integer arithmetic is exact beyond a float's precision") {
  constexpr int64_t big = (int64_t{1} << 60) + 1;
  const auto x = from_vector<int64_t, D>({big, -big});
  CHECK(to_vector(x * 3 - 1) == std::vector{3 * big - 1, -3 * big - 1});
  CHECK(to_vector(abs(x)) == std::vector{big, big});
  CHECK(to_vector(clamp(x, 1 - big, big - 1)) == std::vector{big - 1, 1 - big});
  CHECK(to_vector(x == big - 1) == std::vector{false, false});
  CHECK(values_of(arange<std::int32_t, D>(3) / 2) == numbers{0, 0.5, 1});
}

DEVICE_TEST("casts round, truncate and saturate") {
  const auto x = from_vector<float, D>({-1e30F, -1.9F, 0.5F, 300, not_a_number});
  CHECK(to_vector(cast<std::int8_t>(x)) == std::vector<std::int8_t>{-128, -1, 0, 127, 0});
  CHECK(to_vector(cast<std::uint8_t>(x)) == std::vector<std::uint8_t>{0, 0, 0, 255, 0});
  CHECK(to_vector(cast<std::int32_t>(x)) == std::vector{INT32_MIN, -1, 0, 300, 0});
  CHECK(to_vector(cast<bool>(from_vector<float, D>({0, 0.25F}))) == std::vector{false, true});
  const auto ties = from_vector<float, D>({257, 259, 2049, 2051, 65520});
  CHECK(values_of(cast<bf16>(ties)) == numbers{256, 260, 2048, 2048, 65536});
  CHECK(values_of(cast<f16>(ties)) == numbers{257, 259, 2048, 2052, infinity});
  CHECK_FALSE(cast<int64_t>(trainable(x)).requires_grad());
}

DEVICE_TEST("mixed element types promote, and each gradient keeps its precision") {
  const auto wide = trainable(full<float, D>({2}, 1.001F));
  const auto narrow = trainable(full<bf16, D>({2}, 3));
  static_assert(std::same_as<decltype(wide * narrow), tensor<float, D>>);
  static_assert(std::same_as<decltype(narrow * 2.0), tensor<bf16, D>>);
  static_assert(std::same_as<decltype(narrow + tensor<f16, D>()), tensor<float, D>>);
  static_assert(std::same_as<decltype(narrow + tensor<int64_t, D>()), tensor<bf16, D>>);
  backward(sum(wide * narrow));
  CHECK(values_of(wide.grad()) == numbers{3, 3});
  CHECK(values_of(narrow.grad()) == numbers{1.001F, 1.001F});
}

DEVICE_TEST("compound assignment leaves other copies alone") {
  auto x = full<float, D>({1}, 6);
  const auto before = x;
  x += before;
  x -= 2;
  x *= before;
  x /= 4;
  CHECK(to_scalar(x) == 15);
  CHECK(to_scalar(before) == 6);
}

DEVICE_TEST("shapes that do not broadcast are named, and the device goes on") {
  const auto a = ones<float, D>({2, 3});
  check_mentions(message_of<usage_error>([&] { a + ones<float, D>({4}); }),
                 {"add", "[2, 3]", "[4]"});
  CHECK(to_scalar(sum(a + a)) == 12);
}

DEVICE_TEST("sin, cos and rsqrt are accurate at every magnitude") {
  std::vector<float> given;
  for (int i = -2980; i < 2560; ++i) given.push_back(std::exp2(static_cast<float>(i) / 20));
  const auto x = from_vector<float, D>(given);
  const auto worst = [&](const tensor<float, D>& y, double (*f)(double)) {
    const numbers got = values_of(y);
    numbers ratios;
    for (std::size_t i = 0; i < got.size(); ++i) ratios.push_back(got[i] / f(given[i]));
    return largest_error(ratios, numbers(got.size(), 1.0));
  };
  CHECK(worst(sin(x), [](double a) { return std::sin(a); }) < 4e-7);
  CHECK(worst(sin(-x), [](double a) { return std::sin(-a); }) < 4e-7);
  CHECK(worst(cos(x), [](double a) { return std::cos(a); }) < 4e-7);
  CHECK(worst(rsqrt(x), [](double a) { return 1 / std::sqrt(a); }) < 2.4e-7);

  const auto special = from_vector<float, D>({0, 4, HUGE_VALF});
  CHECK(values_of(rsqrt(special)) == numbers{HUGE_VAL, 0.5, 0});
  CHECK(std::isnan(values_of(rsqrt(-special))[1]));
  CHECK(values_of(sin(special))[0] == 0);
  CHECK(values_of(cos(special))[0] == 1);
  CHECK(std::isnan(values_of(cos(special))[2]));
  CHECK(std::isnan(to_scalar(sin(full<float, D>({}, NAN)))));
  CHECK(sin(zeros<float, D>({0, 3})).shape() == shape{0, 3});
}
