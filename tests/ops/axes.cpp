// The operations that work along axes: layout, reductions and GEMMs.
#include <limits>
#include <numeric>

#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

/// Folds each line along `axis` of an array with three axes, and keeps that axis.
plain folded(const plain& x, int axis, double (*fold)(const numbers&)) {
  shape extents = x.extents;
  const int64_t length = std::exchange(extents[axis], 1);
  const int64_t inner = (axis < 1 ? extents[1] : 1) * (axis < 2 ? extents[2] : 1);
  return tabulate(extents, [&](int64_t at) {
    return fold(tabulate({length}, [&](int64_t i) {
                  return x.broadcast_at(x.extents, (at / inner * length + i) * inner + at % inner);
                }).values);
  });
}

double total(const numbers& line) { return std::accumulate(line.begin(), line.end(), 0.0); }
double average(const numbers& line) { return total(line) / static_cast<double>(line.size()); }
double largest(const numbers& line) { return *std::max_element(line.begin(), line.end()); }
double smallest(const numbers& line) { return *std::min_element(line.begin(), line.end()); }
double log_sum_exp(const numbers& line) {
  double sum = 0;
  for (const double value : line) sum += std::exp(value);
  return std::log(sum);
}

/// [batch..., m, k] times [batch..., k, n]. A vector has its missing axis added by the caller.
plain product(const plain& a, const plain& b, const shape& result) {
  shape left = result;
  shape right = result;
  const int64_t m = result[-2];
  const int64_t n = result[-1];
  const int64_t k = left[-1] = right[-2] = a.extents[-1];
  return tabulate(result, [&](int64_t at) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i)
      sum += a.broadcast_at(left, at / n * k + i) *
             b.broadcast_at(right, (at / n / m * k + i) * n + at % n);
    return sum;
  });
}

}  // namespace

DEVICE_TEST("reductions and softmax along each axis agree with doubles") {
  for_floating_types([]<class T>(T) {
    using X = const tensor<T, D>&;
    using P = const plain&;
    const shape extents{3, 4, 5};
    for (int axis = 0; axis < 3; ++axis) {
      INFO("axis ", axis);
      const auto check = [&](const operation<T, D>& op, double (*fold)(const numbers&)) {
        check_operation<T, D>(op, [&](P a, P) { return folded(a, axis, fold); }, extents);
      };
      check([&](X a, X) { return sum(a, axis, keep_axis); }, total);
      check([&](X a, X) { return mean(a, axis - 3, keep_axis); }, average);
      check([&](X a, X) { return amax(a, axis, keep_axis); }, largest);
      check([&](X a, X) { return amin(a, axis, keep_axis); }, smallest);
      for (const bool logarithm : {false, true}) {
        check_operation<T, D>(
            [&](X a, X) { return logarithm ? log_softmax(a, axis) : softmax(a, axis); },
            [&](P a, P) {
              const plain norms = folded(a, axis, log_sum_exp);
              return tabulate(extents, [&](int64_t at) {
                const double value = a.broadcast_at(extents, at) - norms.broadcast_at(extents, at);
                return logarithm ? value : std::exp(value);
              });
            },
            extents);
      }
    }
    check_operation<T, D>([](X a, X) { return mean(a); },
                          [](P a, P) { return plain{{}, {average(a.values)}}; }, extents);
  });
}

DEVICE_TEST("long sums are kept in float, and integer sums are exact") {
  CHECK(to_scalar(sum(ones<bf16, D>({65'536}))) == 65'536);
  CHECK(to_scalar(mean(full<f16, D>({40'000}, 1000))) == 1000);
  CHECK(values_of(sum(ones<float, D>({20'001, 2}), 0)) == numbers{20'001, 20'001});
  const auto counts = arange<std::int32_t, D>(100'000);
  CHECK(to_scalar(sum(counts)) == 4'999'950'000);
  CHECK(to_scalar(sum(counts < 17)) == 17);
  CHECK(to_scalar(amax(-counts - 1)) == -1);
  CHECK(to_scalar(amin(counts + 1)) == 1);
  CHECK(to_scalar(mean(arange<int64_t, D>(4))) == 1.5);
}

DEVICE_TEST("an empty sum is zero, and an empty maximum is refused") {
  for (const int axis : {0, 1}) {
    full<float, D>({3}, 7);  // leaves dirt in the memory that the sum gets
    const auto none = zeros<float, D>(axis == 0 ? shape{0, 3} : shape{3, 0});
    CHECK(values_of(sum(none, axis)) == numbers{0, 0, 0});
    CHECK(sum(none, 1 - axis).shape() == shape{0});
    CHECK(to_scalar(sum(none)) == 0);
    CHECK(std::isnan(to_scalar(mean(none))));
    check_mentions(message_of<usage_error>([&] { amax(none, axis); }), {"amax", "nothing"});
  }
}

DEVICE_TEST("ties share a maximum's gradient, and argmax takes the first") {
  const auto x = trainable(from_vector<float, D>({1, 5, 5, 2, 0, 1}, {2, 3}));
  backward(sum(amax(x, 1)));
  CHECK(values_of(x.grad()) == numbers{0, 0.5, 0.5, 1, 0, 0});
  CHECK(to_vector(argmax(x)) == std::vector<int64_t>{1, 0});
  CHECK(to_vector(argmax(x, 0)) == std::vector<int64_t>{1, 0, 0});
  const auto spoilt = from_vector<float, D>({1, std::numeric_limits<float>::quiet_NaN(), 2});
  CHECK(to_scalar(argmax(spoilt)) == 1);
  CHECK(std::isnan(to_scalar(amax(spoilt))));
}

DEVICE_TEST("softmax takes large and masked logits") {
  const auto x = from_vector<float, D>({1e4F, 1e4F, -std::numeric_limits<float>::infinity()});
  CHECK(values_of(softmax(x)) == numbers{0.5, 0.5, 0});
  CHECK(largest_error(values_of(log_softmax(x)), {-std::log(2), -std::log(2), -HUGE_VAL}) < 1e-6);
}

DEVICE_TEST("GEMMs and their gradients agree with doubles") {
  struct sizes {
    shape a, b, b_as_matrix, full, result;
  };
  for_floating_types([]<class T>(T) {
    using X = const tensor<T, D>&;
    for (const sizes& s : std::vector<sizes>{
             {{5, 7}, {7, 3}, {7, 3}, {5, 3}, {5, 3}},
             {{1, 8}, {8, 1}, {8, 1}, {1, 1}, {1, 1}},
             {{4, 1}, {1, 3}, {1, 3}, {4, 3}, {4, 3}},
             {{2, 3, 4}, {4, 5}, {4, 5}, {2, 3, 5}, {2, 3, 5}},
             {{3, 4}, {2, 4, 5}, {2, 4, 5}, {2, 3, 5}, {2, 3, 5}},
             {{2, 1, 3, 4}, {3, 4, 2}, {3, 4, 2}, {2, 3, 3, 2}, {2, 3, 3, 2}},
             {{4}, {2, 4, 3}, {2, 4, 3}, {2, 1, 3}, {2, 3}},
             {{3, 4}, {4}, {4, 1}, {3, 1}, {3}},
             {{4}, {4}, {4, 1}, {1, 1}, {}},
             {{3, 0}, {0, 2}, {0, 2}, {3, 2}, {3, 2}},
             {{0, 3}, {3, 2}, {3, 2}, {0, 2}, {0, 2}},
         }) {
      const auto expected = [&](const plain& a, const plain& b) {
        return plain{s.result, product(a, {s.b_as_matrix, b.values}, s.full).values};
      };
      check_operation<T, D>([](X a, X b) { return matmul(a, b); }, expected, s.a, s.b);
      if (s.b.rank() < 2) continue;
      check_operation<T, D>([](X a, X b) { return matmul_transposed(a, transpose(b)); }, expected,
                            s.a, s.b);
    }
  });
}

DEVICE_TEST("a GEMM that spans several tiles and threads is rounded once") {
  if constexpr (Cpu<D>) set_threads<D>(3);
  for_floating_types([]<class T>(T) {
    for (const auto& [m, k, n] : {std::array{1046, 401, 4}, {4, 401, 1046}, {70, 300, 90}}) {
      const auto a = random_normal<T, D>({m, k}, 1);
      const auto b = random_normal<T, D>({k, n}, 2);
      const numbers left = values_of(a);
      const numbers right = values_of(b);
      const plain want = tabulate({m, n}, [&, depth = k, width = n](int64_t at) {
        const double* row = left.data() + at / width * depth;
        const double* column = right.data() + at % width;
        double sum = 0;
        for (int64_t i = 0; i < depth; ++i) sum += row[i] * column[i * width];
        return sum;
      });
      CHECK(relative_error(values_of(matmul(a, b)), want.values) < tolerance<T> / 2);
    }
  });
  if constexpr (Cpu<D>) set_threads<D>(0);
}

DEVICE_TEST("views rearrange elements, and share them where strides allow") {
  const auto x = reshape(arange<float, D>(12), {-1, 4});
  CHECK(x.shape() == shape{3, 4});
  CHECK(values_of(slice(x, 1, 1, -1)) == numbers{1, 2, 5, 6, 9, 10});
  CHECK(slice(x, 0, -1, 3).data() == x.data() + 8);
  CHECK(slice(x, 0, 3, 3).size() == 0);
  CHECK(values_of(reshape(transpose(x), {12})) == numbers{0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11});
  CHECK(reshape(transpose(x), {2, 2, 1, 3}).data() == x.data());
  CHECK(values_of(reshape(slice(x, 1, 0, 2), {2, 3})) == numbers{0, 1, 4, 5, 8, 9});
  CHECK(values_of(expand(slice(x, 1, 0, 1), {3, 2})) == numbers{0, 0, 4, 4, 8, 8});
  CHECK(contiguous(x).data() == x.data());
  CHECK(contiguous(transpose(x)).is_contiguous());
  CHECK(clone(x).data() != x.data());
  const auto column = slice(x, 1, 3, 4);
  CHECK(values_of(concatenate(std::vector{column, slice(x, 1, 0, 0), column + 1}, -1)) ==
        numbers{3, 4, 7, 8, 11, 12});
}

DEVICE_TEST("the gradients of views agree with finite differences") {
  const auto x = trainable(random_normal<float, D>({3, 4}, 1));
  const auto y = trainable(random_normal<float, D>({2, 4}, 2));
  CHECK(gradient_error([&] { return reshape(transpose(x), {2, 6}); }, x) < 1e-4);
  CHECK(gradient_error([&] { return slice(x, 1, 0, 3) * slice(x, 1, 1, 4); }, x) < 1e-4);
  CHECK(gradient_error([&] { return expand(slice(x, 1, 2, 3), {2, 3, 5}); }, x) < 1e-4);
  CHECK(gradient_error([&] { return concatenate(std::vector{x, y, clone(x)}); }, x, y) < 1e-4);
  CHECK(gradient_error([&] { return matmul_transposed(x, x); }, x) < 1e-4);
}

DEVICE_TEST("a shape that does not fit is named with its operation") {
  const auto x = ones<float, D>({2, 3});
  check_usage_error([&] { matmul(x, x); }, {"matmul", "[2, 3] and [2, 3]"});
  check_usage_error([&] { matmul(x, sum(x)); }, {"matmul", "[]"});
  check_usage_error([&] { matmul(ones<float, D>({2, 1, 1}), ones<float, D>({3, 1, 1})); },
                    {"matmul"});
  check_usage_error([&] { reshape(x, {4, -1}); }, {"reshape", "[2, 3]", "[4, -1]"});
  check_usage_error([&] { reshape(x, {-1, -1}); }, {"reshape", "[-1, -1]"});
  check_usage_error([&] { slice(x, 1, 2, 4); }, {"slice", "2 to 4", "[2, 3]"});
  check_usage_error([&] { slice(x, 1, 1, INT64_MIN); }, {"slice"});
  check_usage_error([&] { slice(x, 1, -9, INT64_MAX); }, {"slice"});
  check_usage_error([&] { transpose(x, 0, 2); }, {"transpose", "no axis 2"});
  check_usage_error([&] { sum(x, -3); }, {"sum", "no axis -3"});
  check_usage_error([&] { expand(x, {3}); }, {"expand", "[2, 3]", "[3]"});
  check_usage_error([&] { concatenate(x, transpose(x)); }, {"concatenate", "[2, 3]", "[3, 2]"});
  CHECK(values_of(matmul_transposed(x, x)) == numbers{3, 3, 3, 3});
}
