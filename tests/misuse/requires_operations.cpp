// The operations along axes reject misplaced arguments, and leave alone the
// functions of the standard library that have their names.
#include <berth/berth.hpp>

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

using namespace berth;

namespace misuse {

template <class D>
struct operands {
  tensor<float, D> x;
  tensor<std::int64_t, D> ids;
  std::vector<tensor<float, D>> list;
};

}  // namespace misuse

template <class Keep>
concept KeepsAxis = requires(misuse::operands<cpu<0>> a, Keep keep) { sum(a.x, 0, keep); };
static_assert(KeepsAxis<bool> && !KeepsAxis<int> && !KeepsAxis<std::size_t> && !KeepsAxis<double>);

// The static_asserts let nvcc's front end check the same, without a program to run.
// The expression compiles if `axis` is an integer, and not if it is `keep_axis`.
#define NEEDS_AXIS(...) NEEDS_AXIS_AS(DOCTEST_ANONYMOUS(TakesAxis), __VA_ARGS__)
#define NEEDS_AXIS_AS(TakesAxis, ...)                                                   \
  template <class Axis>                                                                 \
  concept TakesAxis = requires(misuse::operands<cpu<0>> a, Axis axis) { __VA_ARGS__; }; \
  TEST_CASE("keep_axis is no axis for " #__VA_ARGS__) {                                 \
    constexpr bool numbers = TakesAxis<int> && TakesAxis<std::size_t>;                  \
    constexpr bool others = TakesAxis<decltype(keep_axis)> || TakesAxis<double>;        \
    static_assert(numbers && !others, #__VA_ARGS__);                                    \
    CHECK((numbers && !others));                                                        \
  }

// NOLINTBEGIN(readability-identifier-naming): the concepts' names are generated
// clang-format off
NEEDS_AXIS(sum(a.x, axis))
NEEDS_AXIS(sum(a.x, axis, keep_axis))
NEEDS_AXIS(sum(a.x, {0, axis}))
NEEDS_AXIS(mean(a.x, axis))
NEEDS_AXIS(amax(a.x, axis))
NEEDS_AXIS(amin(a.x, axis))
NEEDS_AXIS(argmax(a.x, axis))
NEEDS_AXIS(softmax(a.x, axis))
NEEDS_AXIS(log_softmax(a.x, axis))
NEEDS_AXIS(logsumexp(a.x, axis))
NEEDS_AXIS(variance(a.x, axis))
NEEDS_AXIS(cumsum(a.x, axis))
NEEDS_AXIS(sort(a.x, axis))
NEEDS_AXIS(topk(a.x, 2, axis))
NEEDS_AXIS(squeeze(a.x, axis))
NEEDS_AXIS(unsqueeze(a.x, axis))
NEEDS_AXIS(split(a.x, axis, 2))
NEEDS_AXIS(stack(a.list, axis))
NEEDS_AXIS(pad(a.x, axis, 1, 1))
NEEDS_AXIS(gather(a.x, axis, a.ids))
NEEDS_AXIS(index_select(a.x, axis, a.ids))
NEEDS_AXIS(index_add(a.x, axis, a.ids, a.x))
NEEDS_AXIS(scatter(a.x, axis, a.ids, a.x))
NEEDS_AXIS(select(a.x, axis, 0))
NEEDS_AXIS(flip(a.x, axis))
NEEDS_AXIS(any(a.x, axis))
NEEDS_AXIS(all(a.x, axis))
// clang-format on
// NOLINTEND(readability-identifier-naming)

template <class X, class I>
constexpr int calls_that_take =
    requires(X x) { sin(x); } + requires(X x) { variance(x, 0); } +
    requires(X x) { logsumexp(x); } + requires(I index) { one_hot<bf16>(index, 2); } +
    requires(X x, I index) { gather(x, 0, index); } + requires(X x) { floor(x); } +
    requires(X x) { round(x); } + requires(X x) { log1p(x); } + requires(X x) { erf(x); } +
    requires(X x) { softplus(x); } + requires(X x) { log_sigmoid(x); } +
    requires(X x) { isnan(x); } + requires(X x) { pow(x, x); } + requires(X x) { mse_loss(x, x); } +
    requires(X x) { conv1d(x, x); } + requires(X x, I index) { scatter(x, 0, index, x); };

// Functions of real numbers take no integers, and indices are not real numbers.
static_assert(calls_that_take<tensor<float, cpu<0>>, tensor<int, cpu<0>>> == 16);
static_assert(calls_that_take<tensor<int, cpu<0>>, tensor<float, cpu<0>>> == 0);

TEST_CASE("the standard sort, sin and cos are still found beside berth's") {
  std::vector list{zeros<float, cpu<0>>({2}), zeros<float, cpu<0>>({1})};
  sort(list.begin(), list.end(), [](const auto& a, const auto& b) { return a.size() < b.size(); });
  CHECK(list[0].size() == 1);
  CHECK(sin(0.0) + cos(0.0) == 1);
  CHECK(floor(1.5) + round(1.5) + erf(0.0) + log1p(0.0) + pow(2.0, 2) == 7);
}
