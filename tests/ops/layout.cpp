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
