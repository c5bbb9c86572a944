// The operations that cut, join and reorder axes.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;

DEVICE_TEST("split cuts into equal parts or given sizes, and each part has a gradient") {
  const auto x = trainable(reshape(arange<float, D>(12), {2, 6}));
  const auto thirds = split(x, -1, 3);
  REQUIRE(thirds.size() == 3);
  CHECK(values_of(thirds[1]) == numbers{2, 3, 8, 9});
  const auto uneven = split(x, 1, {1, 0, 5});
  REQUIRE(uneven.size() == 3);
  CHECK(uneven[1].shape() == shape{2, 0});
  CHECK(split(x, 1, {6}).size() == 1);
  backward(sum(thirds[1]) + 2 * sum(uneven[0]));
  CHECK(values_of(x.grad()) == numbers{2, 0, 1, 1, 0, 0, 2, 0, 1, 1, 0, 0});

  check_usage_error([&] { split(x, 1, 4); }, {"split", "[2, 6]", "4 equal parts", "sizes"});
  check_usage_error([&] { split(x, 1, 0); }, {"split", "0 equal parts"});
  check_usage_error([&] { split(x, 1, {2, 3}); }, {"split", "add up to 5", "has 6"});
  check_usage_error([&] { split(x, 1, {7, -1}); }, {"split", "size 7"});
}

DEVICE_TEST("permute reorders axes without a copy") {
  const auto x = trainable(reshape(arange<float, D>(24), {2, 3, 4}));
  const auto y = permute(x, {-1, 0, 1});
  CHECK(y.shape() == shape{4, 2, 3});
  CHECK(y.data() == x.data());
  CHECK(values_of(y) == values_of(transpose(transpose(x, 1, 2), 0, 1)));
  backward(y, detach(y));
  CHECK(values_of(x.grad()) == values_of(x));
  check_usage_error([&] { permute(x, {1, 0}); }, {"permute", "2 axes", "[2, 3, 4]"});
  check_usage_error([&] { permute(x, {0, 2, -1}); }, {"permute", "axis 2", "twice"});
  check_usage_error([&] { permute(x, {0, 1, 3}); }, {"permute", "no axis 3"});
}

DEVICE_TEST("squeeze and unsqueeze drop and add axes of extent 1") {
  const auto x = trainable(ones<float, D>({1, 3, 1, 0}));
  CHECK(squeeze(x).shape() == shape{3, 0});
  CHECK(squeeze(x, -2).shape() == shape{1, 3, 0});
  CHECK(squeeze(x, {0, 2}).shape() == shape{3, 0});
  CHECK(unsqueeze(x, -1).shape() == shape{1, 3, 1, 0, 1});
  CHECK(unsqueeze(x, 0).requires_grad());
  const auto turned = transpose(ones<float, D>({2, 3}));
  CHECK(squeeze(unsqueeze(turned, 1)).data() == turned.data());
  check_usage_error([&] { squeeze(x, 1); }, {"squeeze", "axis 1", "[1, 3, 1, 0]"});
  check_usage_error([&] { unsqueeze(x, 5); }, {"unsqueeze", "-5 to 4", "not 5"});
  check_usage_error([&] { unsqueeze(ones<float, D>({1, 1, 1, 1, 1, 1}), 0); },
                    {"unsqueeze", "no room"});
}

DEVICE_TEST("stack joins along a new axis") {
  const auto a = trainable(arange<float, D>(2));
  const auto b = trainable(a + 2);
  CHECK(values_of(stack(a, b)) == numbers{0, 1, 2, 3});
  const auto y = stack(std::vector{a, b, a}, -1);
  CHECK(y.shape() == shape{2, 3});
  CHECK(values_of(y) == numbers{0, 2, 0, 1, 3, 1});
  backward(y, reshape(arange<float, D>(6), {2, 3}));
  CHECK(values_of(a.grad()) == numbers{2, 8});
  CHECK(values_of(b.grad()) == numbers{1, 4});
  CHECK(stack(sum(a), sum(b)).shape() == shape{2});
  check_usage_error([&] { stack(a, ones<float, D>({3})); }, {"stack", "[2]", "[3]"});
  check_usage_error([&] { stack(std::vector<tensor<float, D>>{}); }, {"stack", "no tensors"});
}

DEVICE_TEST("pad adds a value at both ends of an axis") {
  const auto x = trainable(reshape(arange<float, D>(4), {2, 2}));
  CHECK(values_of(pad(x, 0, 1, 0)) == numbers{0, 0, 0, 1, 2, 3});
  const auto y = pad(transpose(x), -1, 1, 2, 9);
  CHECK(values_of(y) == numbers{9, 0, 2, 9, 9, 9, 1, 3, 9, 9});
  backward(y, reshape(arange<float, D>(10), {2, 5}));
  CHECK(values_of(x.grad()) == numbers{1, 6, 2, 7});
  constexpr std::int64_t large = (std::int64_t{1} << 60) + 1;
  CHECK(to_vector(pad(zeros<std::int64_t, D>({0}), 0, 0, 1, large)) == std::vector{large});
  check_usage_error([&] { pad(x, 0, -1, 0); }, {"pad", "-1", "slice"});
}
