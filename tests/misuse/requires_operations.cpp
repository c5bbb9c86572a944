// The operations along axes reject mixed devices and misplaced arguments, and leave alone the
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
  ranking<float, D> best;
  layer_norm<float, D> norm;
};

}  // namespace misuse

// The static_asserts let nvcc's front end check the same, without a program to run.
// The expression compiles if `a` and `b` are on one device, and only then.
#define SAME_DEVICE(...) SAME_DEVICE_AS(DOCTEST_ANONYMOUS(Accepts), __VA_ARGS__)
#define SAME_DEVICE_AS(Accepts, ...)                                                             \
  template <class D, class Other>                                                                \
  concept Accepts = requires(misuse::operands<D> a, misuse::operands<Other> b) { __VA_ARGS__; }; \
  TEST_CASE("only one device is taken by " #__VA_ARGS__) {                                       \
    constexpr bool same = Accepts<gpu<1>, gpu<1>> && Accepts<cpu<0>, cpu<0>>;                    \
    constexpr bool mixed =                                                                       \
        Accepts<gpu<0>, gpu<1>> || Accepts<gpu<0>, cpu<0>> || Accepts<cpu<0>, cpu<1>>;           \
    static_assert(same && !mixed, #__VA_ARGS__);                                                 \
    CHECK((same && !mixed));                                                                     \
  }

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
SAME_DEVICE(gather(a.x, 0, b.ids))
SAME_DEVICE(index_select(a.x, 0, b.ids))
SAME_DEVICE(index_add(b.x, 0, a.ids, a.x))
SAME_DEVICE(index_add(a.x, 0, b.ids, a.x))
SAME_DEVICE(index_add(a.x, 0, a.ids, b.x))
SAME_DEVICE(stack(a.x, b.x))
SAME_DEVICE(stack(a.x, b.x, 1))
SAME_DEVICE(layer_normalize(b.x, a.x, a.x))
SAME_DEVICE(layer_normalize(a.x, b.x, a.x))
SAME_DEVICE(layer_normalize(a.x, a.x, b.x, 1e-5F))
SAME_DEVICE(a.norm(b.x))
SAME_DEVICE(a.norm = b.norm)

// A result stays on its operand's device.
SAME_DEVICE(a.best = topk(b.x, 2))
SAME_DEVICE(a.best = sort(b.x))
SAME_DEVICE(gather(a.x, 0, topk(b.x, 2).indices))
SAME_DEVICE(a.ids = one_hot(b.ids, 2))
SAME_DEVICE(a.list = split(b.x, 0, 2))
SAME_DEVICE(a.x = stack(b.list))
SAME_DEVICE(a.x = cumsum(b.x))
SAME_DEVICE(a.x = permute(b.x, {1, 0}))
SAME_DEVICE(a.x = squeeze(b.x))
SAME_DEVICE(a.x = unsqueeze(b.x, 0))
SAME_DEVICE(a.x = pad(b.x, 0, 1, 1))
SAME_DEVICE(a.x = sin(b.x))
SAME_DEVICE(a.x = cos(b.x))
SAME_DEVICE(a.x = rsqrt(b.x))
SAME_DEVICE(a.x = gelu_tanh(b.x))
SAME_DEVICE(a.x = logsumexp(b.x))
SAME_DEVICE(a.x = variance(b.x))
SAME_DEVICE(a.x = sum(b.x, {0, 1}))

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
// clang-format on
// NOLINTEND(readability-identifier-naming)

template <class X, class I>
constexpr int calls_that_take =
    requires(X x) { sin(x); } + requires(X x) { variance(x, 0); } +
    requires(X x) { logsumexp(x); } + requires(I index) { one_hot<bf16>(index, 2); } +
    requires(X x, I index) { gather(x, 0, index); };

// Functions of real numbers take no integers, and indices are not real numbers.
static_assert(calls_that_take<tensor<float, cpu<0>>, tensor<int, cpu<0>>> == 5);
static_assert(calls_that_take<tensor<int, cpu<0>>, tensor<float, cpu<0>>> == 0);

TEST_CASE("the standard sort, sin and cos are still found beside berth's") {
  std::vector list{zeros<float, cpu<0>>({2}), zeros<float, cpu<0>>({1})};
  sort(list.begin(), list.end(), [](const auto& a, const auto& b) { return a.size() < b.size(); });
  CHECK(list[0].size() == 1);
  CHECK(sin(0.0) + cos(0.0) == 1);
}
