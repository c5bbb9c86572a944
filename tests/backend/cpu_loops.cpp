// The CPU's GEMM, thread pool and exponential. CTest runs this file with each instruction set.
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/multiply.hpp>

#include <random>

#include "support/gradient.hpp"

using namespace berth;
using detail::array;
using detail::i64;

namespace {

/// A random matrix among NaNs, which a GEMM must neither read nor write.
struct padded_matrix {
  array whole, own;

  padded_matrix(dtype type, i64 rows, i64 columns, bool transpose, std::uint64_t seed) {
    detail::device& place = detail::device_for<cpu<0>>();
    if (transpose) std::swap(rows, columns);
    whole = allocate(place, type, {rows, columns + 5});
    map_into(whole, detail::formula::copy, NAN);
    own = sliced(whole, 1, 3, columns);
    assign(own, random_array(place, type, {rows, columns}, seed, true, 0, 1));
    if (transpose) own = transposed(own);
  }
};

void check_gemm(dtype type, i64 m, i64 n, i64 k, std::mt19937& draw) {
  const auto coin = [&] { return draw() % 2 == 0; };
  const dtype result = coin() ? type : dtype::f32;
  const float alpha = coin() ? 1 : -0.75F, beta = coin() ? 0 : 1;
  INFO(detail::text(type, " to ", result, ", ", m, " x ", n, " x ", k, ", ", alpha, ", ", beta));
  const padded_matrix a(type, m, k, coin(), draw()), b(type, k, n, coin(), draw());
  const padded_matrix c(result, m, n, false, draw());
  const auto left = testing::values_of(a.own), right = testing::values_of(b.own);
  std::vector<double> want = testing::values_of(c.own);
  for (i64 at = 0; double& each : want) {
    const double *row = left.data() + at / n * k, *column = right.data() + at % n;
    each *= beta;
    for (i64 i = 0; i < k; ++i) each += alpha * row[i] * column[i * n];
    ++at;
  }
  if (beta == 0) map_into(c.own, detail::formula::copy, NAN);
  multiply_into(c.own, a.own, b.own, alpha, beta);
  // One rounding to the result's type, so the sums were floats.
  const double limit = result == dtype::f32 ? 2e-6 : (result == dtype::f16 ? 0x1p-11 : 0x1p-8);
  CHECK(testing::relative_error(testing::values_of(c.own), want) < limit);
  CHECK(std::ranges::count_if(testing::values_of(c.whole),
                              [](double x) { return std::isnan(x); }) == 5 * m);
}

}  // namespace

TEST_CASE("a GEMM on a CPU agrees with its definition for any layout, type and scaling") {
  std::mt19937 draw(22);
  const auto size = [&](unsigned least, unsigned most) {
    return static_cast<i64>(least + draw() % (most - least));
  };
  for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
    for (int i = 0; i < 16; ++i) check_gemm(type, size(4, 70), size(4, 70), size(1, 90), draw);
    for (int i = 0; i < 2; ++i) check_gemm(type, 5, 7, 9001, draw);  // in passes over the depth
    check_gemm(type, 1056, 17, 100, draw);                           // in several tiles
    check_gemm(type, 1, 2113, 33, draw);
  }
}

TEST_CASE("a thread pool runs each part once, and passes on a part's exception") {
  detail::thread_pool pool;
  for (const int threads : {3, 1, 2}) {
    std::vector<std::atomic<int>> runs(100);
    std::atomic<int> strangers = 0;
    for (int round = 0; round < 50; ++round) {
      pool.run(threads, std::ssize(runs), [&](i64 part, int worker) {
        ++runs[static_cast<std::size_t>(part)];
        strangers += static_cast<int>(worker >= threads);
      });
    }
    CHECK(std::ranges::all_of(runs, [](const auto& each) { return each == 50; }));
    CHECK(strangers == 0);
    testing::check_usage_error(
        [&] {
          pool.run(threads, 64, [](i64 part, int) { detail::require(part != 40, "part 40"); });
        },
        {"part 40"});
  }
}

TEST_CASE("the softmax's exponential is close to the exact one, and keeps its special values") {
  using detail::fast_exponential;
  double worst = 0;
  for (int i = -8700; i <= 8800; ++i) {
    const float x = static_cast<float>(i) / 100;
    const double error = std::abs(fast_exponential(x) / std::exp(double{x}) - 1);
    worst = std::max(worst, error / (3 + std::abs(x)));
  }
  CHECK(worst < 1e-7);
  CHECK(fast_exponential(0) == 1);
  for (const float far : {90.0F, 1e7F, 3e38F, INFINITY}) {
    CHECK(fast_exponential(-far) == 0);
    CHECK(fast_exponential(far) == INFINITY);
  }
  CHECK(std::isnan(fast_exponential(NAN)));
  CHECK(std::isnan(fast_exponential(-NAN)));
}
