// sort and topk, against the standard library's sort with ties broken by position.
#include <numeric>

#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

/// The positions of the first `k` of each row of `values` in that order.
std::vector<int64_t> first_positions(const numbers& values, int64_t length, int64_t k,
                                     sort_order order) {
  std::vector<int64_t> out;
  std::vector<int64_t> row(static_cast<std::size_t>(length));
  for (const double* x = values.data(); x != values.data() + values.size(); x += length) {
    std::iota(row.begin(), row.end(), 0);
    std::sort(row.begin(), row.end(), [&](int64_t a, int64_t b) {
      if (x[a] == x[b]) return a < b;
      return order == sort_order::ascending ? x[a] < x[b] : x[b] < x[a];
    });
    out.insert(out.end(), row.begin(), row.begin() + k);
  }
  return out;
}

}  // namespace

DEVICE_TEST("topk and sort break ties by position, at every length and k") {
  for (const int64_t length : {1, 2, 8, 9, 17, 64, 65, 200, 1100, 2500}) {
    // bf16 has few values, so that long rows have many ties.
    const auto x = random_normal<bf16, D>({3, length}, 1);
    const numbers values = values_of(x);
    for (const sort_order order : {sort_order::ascending, sort_order::descending}) {
      for (const int64_t k : {int64_t{1}, int64_t{8}, int64_t{50}, length / 2, length}) {
        if (k > length) continue;
        INFO(k, " of ", length);
        const auto best = k == length ? sort(x, -1, order) : topk(x, k, -1, order);
        CHECK((to_vector(best.indices) == first_positions(values, length, k, order)));
        CHECK((values_of(best.values) == values_of(gather(x, 1, best.indices))));
      }
    }
  }
}

DEVICE_TEST("topk takes a row as long as a vocabulary") {
  const auto x = random_normal<float, D>({70000}, 2);
  CHECK(to_vector(topk(x, 5).indices) ==
        first_positions(values_of(x), x.size(), 5, sort_order::descending));
}

TEST_CASE("a CPU sorts integers of any range, and rows longer than a segment") {
  const auto noise = random_normal<float, cpu<0>>({2, 300}, 4);
  for (const float scale : {0.0F, 9.0F, 1e3F, 1e18F}) {
    const auto x = cast<int64_t>(noise * scale);
    CHECK((to_vector(sort(x).indices) ==
           first_positions(values_of(x), 300, 300, sort_order::ascending)));
  }
  const auto x = random_normal<bf16, cpu<0>>({300000}, 5);
  CHECK((to_vector(topk(x, 2000).indices) ==
         first_positions(values_of(x), x.size(), 2000, sort_order::descending)));
}

DEVICE_TEST("sort orders NaN last, both zeros alike, and integers exactly") {
  const auto x = from_vector<float, D>({NAN, 0.0F, HUGE_VALF, -0.0F, -NAN, -HUGE_VALF, -1e-45F});
  CHECK(values_of(sort(x).indices) == numbers{5, 6, 1, 3, 2, 0, 4});
  CHECK(values_of(topk(x, 5).indices) == numbers{0, 4, 2, 1, 3});

  constexpr int64_t most = std::numeric_limits<int64_t>::max();
  const auto whole = from_vector<int64_t, D>({most, -most - 1, most - 1, 0});
  CHECK(to_vector(sort(whole).values) == std::vector<int64_t>{-most - 1, 0, most - 1, most});
  CHECK(values_of(topk(whole, 4).indices) == numbers{0, 2, 3, 1});
  CHECK(values_of(sort(whole > 0).indices) == numbers{1, 3, 0, 2});
}

DEVICE_TEST("topk works along any axis and layout, and its gradient goes to the chosen") {
  const auto x = trainable(random_normal<float, D>({4, 40, 3}, 3));
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t k = x.shape()[axis] - 1;
    for (const layout how : layouts) {
      const auto [values, indices] = topk(laid_out(x, how), k, axis);
      CHECK(to_vector(transpose(indices, axis, -1)) ==
            first_positions(values_of(transpose(x, axis, -1)), k + 1, k, sort_order::descending));
      backward(values, detach(values));
      CHECK(values_of(x.grad()) == values_of(where(x == amin(x, axis, keep_axis), 0, x)));
      x.zero_grad();
    }
  }
}

DEVICE_TEST("topk takes empty tensors, refuses a k outside the axis, and its result travels") {
  const auto x = ones<float, D>({2, 3});
  CHECK(topk(x, 0).values.shape() == shape{2, 0});
  CHECK(sort(ones<float, D>({0, 3})).indices.shape() == shape{0, 3});
  CHECK(sort(ones<float, D>({3, 0})).values.shape() == shape{3, 0});
  const ranking<float, Other> moved = transfer<Other>(topk(x, 2));
  CHECK(values_of(moved.indices) == numbers{0, 1, 0, 1});
  check_usage_error([&] { topk(x, 4); }, {"topk", "k is 4", "[2, 3]"});
  check_usage_error([&] { topk(x, -1); }, {"topk", "k is -1"});
  check_usage_error([&] { sort(x, 2); }, {"sort", "no axis 2"});
}
