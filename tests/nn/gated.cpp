#include <berth/nn/linear.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/tensor/host.hpp>

#include "support/test.hpp"

using namespace berth;

DEVICE_TEST("a gated linear layer is the layer after swiglu, and keeps less") {
  using floats = tensor<float, D>;
  // The bits tell which of gate, up, the weight and the adapter are trained, and if it drops out.
  for (const unsigned bits : {1U, 2U, 4U, 8U, 11U, 15U, 27U}) {
    CAPTURE(bits);
    std::size_t kept[2] = {};
    const auto run = [&](bool fused) {
      std::uint64_t seed = 0;
      std::vector<floats> leaves;
      const auto make = [&](const shape& extents, unsigned bit) {
        const auto x = random_normal<float, D>(extents, ++seed);
        return (bits & bit) != 0 ? leaves.emplace_back(trainable(x)) : x;
      };
      const floats gate = make({6, 37}, 1), up = make({6, 37}, 2), w = make({5, 37}, 4);
      const floats a = make({3, 37}, 8), b = make({5, 3}, 8);
      const linear<float, D> layer{w, {}, lora<D>{a, b, 0.5F, 0.25F, 7}};
      const bool drops = (bits & 16U) != 0;
      const auto keys =
          drops ? from_vector<std::int64_t, D>(std::vector<std::int64_t>{1, 2, 3, 4, 5, 6})
                : tensor<std::int64_t, D>{};
      const std::size_t before = memory_usage<D>().in_use;
      // Nothing else holds `gate * 1`, so backward may overwrite it; `up` it must leave alone.
      const floats y = fused   ? layer.gated(gate * 1, up, keys)
                       : drops ? layer(swiglu(gate * 1, up), keys)
                               : matmul(swiglu(gate * 1, up), transpose(w + 0.5F * matmul(b, a)));
      kept[fused ? 1 : 0] = memory_usage<D>().in_use - before;
      backward(y, random_normal<float, D>(y.shape(), 99));
      std::vector all{to_vector(y), to_vector(up)};
      for (const floats& leaf : leaves) all.push_back(to_vector(leaf.grad()));
      return all;
    };
    const auto got = run(true), want = run(false);
    for (std::size_t i = 0; i < want.size(); ++i)
      CHECK(testing::relative_error(testing::doubles(got[i]), testing::doubles(want[i])) < 2e-6);
    if (bits == 27) CHECK(kept[0] - kept[1] == sizeof(float) * 6 * 37);
  }
  const auto layer = make_linear<float, D>(4, 2, 1);
  testing::check_mentions(testing::message_of<usage_error>([&] {
                            layer.gated(zeros<float, D>({3, 4}), zeros<float, D>({1, 4}));
                          }),
                          {"linear", "[3, 4]", "[1, 4]"});
}
