// Reductions over several axes, logsumexp, variance and running sums.
#include <numeric>

#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

using folder = double (*)(const numbers&);

/// Folds the elements of `x` that broadcasting pairs with each element of the shape `kept`.
plain folded_to(const plain& x, const shape& kept, folder fold) {
  const plain places = tabulate(kept, [](int64_t at) { return static_cast<double>(at); });
  std::vector<numbers> groups(places.values.size());
  for (int64_t at = 0; const double value : x.values)
    groups[static_cast<std::size_t>(places.broadcast_at(x.extents, at++))].push_back(value);
  return tabulate(kept, [&](int64_t at) { return fold(groups[static_cast<std::size_t>(at)]); });
}

double sum_of(const numbers& x) { return std::accumulate(x.begin(), x.end(), 0.0); }
double mean_of(const numbers& x) { return sum_of(x) / static_cast<double>(x.size()); }
double largest_of(const numbers& x) { return *std::max_element(x.begin(), x.end()); }

double logsumexp_of(const numbers& x) {
  double sum = 0;
  for (const double value : x) sum += std::exp(value);
  return std::log(sum);
}

double variance_of(const numbers& x) {
  const double centre = mean_of(x);
  double sum = 0;
  for (const double value : x) sum += (value - centre) * (value - centre);
  return sum / static_cast<double>(x.size() - 1);
}

numbers running_sums_of(numbers x, const shape& extents, int axis, bool reversed = false) {
  const auto length = static_cast<std::size_t>(extents[axis]);
  const auto inner = static_cast<std::size_t>(detail::dense_strides(extents)[axis]);
  if (reversed) std::reverse(x.begin(), x.end());
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (i / inner % length > 0) x[i] += x[i - inner];
  }
  if (reversed) std::reverse(x.begin(), x.end());
  return x;
}

}  // namespace

DEVICE_TEST("reductions over lists of axes and their gradients agree with doubles") {
  const auto check_type = []<class T>(T) {
    using X = const tensor<T, D>&;
    const shape extents{2, 3, 2, 3};
    for (const std::vector<int>& list :
         std::vector<std::vector<int>>{{1}, {-1, 0}, {0, 2, 1}, {3, 2}}) {
      shape kept = extents;
      for (const int axis : list) kept[axis] = 1;
      const auto check = [&](const operation<T, D>& op, folder fold) {
        check_operation<T, D>(
            op, [&](const plain& a, const plain&) { return folded_to(a, kept, fold); }, extents);
      };
      check([&](X a, X) { return sum(a, list, keep_axis); }, sum_of);
      check([&](X a, X) { return mean(a, list, keep_axis); }, mean_of);
      check([&](X a, X) { return amax(a, list, keep_axis); }, largest_of);
      check([&](X a, X) { return logsumexp(a, list, keep_axis); }, logsumexp_of);
      check([&](X a, X) { return variance(a, list, keep_axis); }, variance_of);
    }
  };
  check_type(float{});
  check_type(f16{});
}

DEVICE_TEST("a list of axes is dropped unless kept, and an empty one means all") {
  const auto x = reshape(arange<std::int32_t, D>(24), {2, 3, 4});
  CHECK(to_vector(sum(x, {0, 2})) == std::vector<int64_t>{60, 92, 124});
  CHECK(values_of(amin(x, {-1, 0})) == numbers{0, 4, 8});
  CHECK(mean(x, {0, 2}).shape() == shape{3});
  CHECK(sum(x, {}, keep_axis).shape() == shape{1, 1, 1});
  CHECK(sum(x, 1, true).shape() == shape{2, 1, 4});
  CHECK(argmax(x).shape() == shape{2, 3});
  CHECK(values_of(sum(ones<float, D>({0, 2, 3}), {0, 2})) == numbers{0, 0});
  check_usage_error([&] { sum(x, {2, -1}); }, {"sum", "axis 2", "twice"});
  check_usage_error([&] { amax(x, {0, 3}); }, {"amax", "no axis 3"});
}

DEVICE_TEST("logsumexp and variance take extreme values") {
  constexpr float inf = HUGE_VALF;
  const auto x = from_vector<float, D>({1000, -inf, -inf, -inf, inf, 1}, {3, 2});
  CHECK(values_of(logsumexp(x, 1)) == numbers{1000, -HUGE_VAL, HUGE_VAL});
  CHECK(values_of(logsumexp(transpose(x), 0)) == numbers{1000, -HUGE_VAL, HUGE_VAL});
  CHECK(std::isnan(to_scalar(logsumexp(from_vector<float, D>({1, NAN, 2})))));
  CHECK(to_scalar(logsumexp(full<float, D>({}, 3))) == 3);
  for (const int length : {3000, 17000})
    CHECK(std::abs(to_scalar(logsumexp(zeros<float, D>({length}))) - std::log(length)) < 2e-6);
  CHECK(to_scalar(logsumexp(zeros<float, D>({0}))) == -inf);

  const auto far = arange<float, D>(5) + 1e6F;
  CHECK(to_scalar(variance(far)) == 2.5F);
  CHECK(to_scalar(variance(far, 0, {.correction = 0})) == 2);
  CHECK(variance(far, 0, keep_axis, {.correction = 0}).shape() == shape{1});
  CHECK(std::isnan(to_scalar(variance(ones<float, D>({1})))));
}

DEVICE_TEST("cumsum and its gradient agree with doubles along each axis") {
  for_floating_types([]<class T>(T) {
    for (int axis = 0; axis < 3; ++axis) {
      check_operation<T, D>([&](const auto& a, const auto&) { return cumsum(a, axis - 3); },
                            [&](const plain& a, const plain&) {
                              return plain{a.extents, running_sums_of(a.values, a.extents, axis)};
                            },
                            {2, 3, 10});
    }
  });
}

DEVICE_TEST("cumsum carries across the spans of a long axis, in both directions") {
  // Small whole numbers, so that every sum is exact.
  for (const shape& extents :
       {shape{2, Gpu<D> ? 4203 : 270000, 1}, shape{3, 301, 1}, shape{2, 8300, 3}}) {
    const auto whole = cast<int64_t>(random_uniform<float, D>(extents, 1, -9, 9));
    const numbers values = values_of(whole);
    CHECK((values_of(cumsum(whole, 1)) == running_sums_of(values, extents, 1)));
    const auto x = trainable(cast<float>(whole));
    const auto y = cumsum(x, 1);
    CHECK((values_of(y) == running_sums_of(values, extents, 1)));
    backward(y, detach(x));
    CHECK((values_of(x.grad()) == running_sums_of(values, extents, 1, true)));
  }
  CHECK(to_vector(cumsum(ones<bool, D>({3}))) == std::vector<int64_t>{1, 2, 3});
  CHECK(values_of(cumsum(ones<bf16, D>({1024}))).back() == 1024);
  CHECK(cumsum(ones<float, D>({2, 0})).shape() == shape{2, 0});
  check_usage_error([&] { cumsum(ones<float, D>({2}), 1); }, {"cumsum", "no axis 1"});
}
