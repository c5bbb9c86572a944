// Selecting, stepping, scattering and tiling. The expected values are PyTorch's.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

DEVICE_TEST("indexing and stepped slices are views, or copies for a tensor of indices") {
  const auto x = trainable(reshape(arange<float, D>(12), {3, 4}));
  CHECK(to_scalar(x[1][-1]) == 7);
  CHECK(x[2].data() == x.data() + 8);
  CHECK(values_of(select(x, 1, 2)) == numbers{2, 6, 10});
  CHECK(values_of(slice(x, 1, 1, 4, 2)) == numbers{1, 3, 5, 7, 9, 11});
  CHECK(values_of(slice(x, 0, 0, 3, 5)) == numbers{0, 1, 2, 3});
  CHECK(slice(x, 0, 1, 1, 2).shape() == shape{0, 4});
  const auto index = from_vector<int64_t, D>({2, 0, 0, 2}, {2, 2});
  CHECK(x[index].shape() == shape{2, 2, 4});
  CHECK(values_of(select(x, -1, index)[1]) == numbers{6, 4, 4, 6});
  CHECK(gradient_error([&] { return x[index] * slice(x, 1, 0, 4, 3)[1][1] + x[-1]; }, x) < 1e-3);
  check_usage_error([&] { x[3]; }, {"select", "3"});
  check_usage_error([&] { slice(x, 0, 0, 3, -1); }, {"slice", "step", "flip"});
}

DEVICE_TEST("scatter writes along each axis, and the last of equal indices wins") {
  const auto x = trainable(reshape(arange<float, D>(6), {2, 3}));
  const auto source = trainable(from_vector<float, D>({10, 20, 30, 40}, {2, 2}));
  const auto index = from_vector<int64_t, D>({2, 0, 1, 1}, {2, 2});
  CHECK(values_of(scatter(x, 1, index, source)) == numbers{20, 1, 10, 3, 40, 5});
  CHECK(values_of(scatter(x, 0, minimum(index, 1), source)) == numbers{0, 20, 2, 30, 40, 5});
  CHECK(values_of(scatter(cast<int>(x), -1, index, full<int, D>({}, 9))) ==
        numbers{9, 1, 9, 3, 9, 5});
  CHECK(gradient_error([&] { return scatter(x, 1, index, source); }, x, source) < 1e-3);
  check_mentions(message_of([&] { to_vector(scatter(x, 0, index, source)); }), {"scatter", "2"});
}

DEVICE_TEST("tril, triu, flip, repeat and lists in braces") {
  const auto x = trainable(reshape(arange<float, D>(6) + 1, {2, 3}));
  CHECK(values_of(tril(x)) == numbers{1, 0, 0, 4, 5, 0});
  CHECK(values_of(tril(x / 0 * 0, -2)) == numbers(6));  // what is masked may be NaN
  CHECK(values_of(triu(cast<bool>(x), 1)) == numbers{0, 1, 1, 0, 0, 1});
  CHECK(values_of(flip(x, 1)) == numbers{3, 2, 1, 6, 5, 4});
  CHECK(values_of(flip(x)) == numbers{6, 5, 4, 3, 2, 1});
  CHECK(values_of(repeat(x, {1, 2})) == numbers{1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6});
  CHECK(repeat(x, {2, 2, 0}).shape() == shape{2, 4, 0});
  CHECK(values_of(concatenate({x[1], ones_like(x[0]), full_like(x[0], 7)})) ==
        numbers{4, 5, 6, 1, 1, 1, 7, 7, 7});
  CHECK(stack({x, zeros_like(x), x}, -1).shape() == shape{2, 3, 3});
  CHECK(gradient_error([&] { return tril(repeat(flip(x, 0), {2, 3, 2}), 1); }, x) < 1e-3);
  check_usage_error([&] { tril(x[0]); }, {"tril", "[3]"});
  check_usage_error([&] { repeat(x, {2}); }, {"repeat", "[2, 3]"});
}

DEVICE_TEST("any and all count a NaN as true, and reduce nothing as PyTorch does") {
  const auto x = from_vector<float, D>({0, 0, NAN, 0.25F, -1, 1}, {3, 2});
  CHECK(values_of(any(x, 1)) == numbers{0, 1, 1});
  CHECK(values_of(all(x, 1)) == numbers{0, 1, 1});
  CHECK(values_of(all(x > -2, 0, keep_axis)) == numbers{0, 1});
  CHECK(to_scalar(any(isnan(x))));
  CHECK_FALSE(to_scalar(any(zeros<bool, D>({0}))));
  CHECK(to_scalar(all(zeros<bool, D>({0}))));
}
