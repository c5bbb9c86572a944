// The losses split by vocabulary, in one process. tests/simulator and tests/ranks have the others.
#include <berth/berth.hpp>

#include <loss/batch.hpp>

#include "split_calls.hpp"

using namespace berth;
using namespace testing;
using namespace testing::losses;

DEVICE_TEST("the loss fixtures hold on 2 shards") {
  if constexpr (Cpu<D>) {
    check_fixtures(split_calls<float, D, Other>());
    check_fixtures(split_calls<f16, D, Other>());
  }
  check_fixtures(split_calls<bf16, D, Other>(), is_simulated());
}

TEST_CASE("the loss fixtures hold on 3 and 8 shards") {
  check_fixtures(split_calls<float, cpu<0>, cpu<1>, cpu<2>>());
  check_fixtures(on_eight<float, cpu>());
  check_fixtures(on_eight<bf16, cpu>());
}

DEVICE_TEST("a split loss is right at the shards' edges, and with uneven and empty shards") {
  for (const std::vector<std::int64_t>& sizes :
       {std::vector<std::int64_t>{}, {0, 11}, {11, 0}, {1, 10}})
    check_edges<D>(split_calls<float, D, Other>(sizes), 11);
}

TEST_CASE("a vocabulary may be smaller than the number of devices, or take several slabs") {
  for (const std::int64_t vocabulary : {1, 3, 21})
    check_edges<cpu<0>>(on_eight<float, cpu>(), vocabulary);
  check_against_whole<cpu<0>>(
      split_calls<float, cpu<0>, cpu<1>>({600, 100}), each_label(700, true, 20),
      {.path = loss_path::epilogue, .frozen = true, .workspace_bytes = 40'000});
}

DEVICE_TEST("a split loss takes a trained head's gradient directly, and reports a bad label") {
  const batch<float, D> plain;
  backward(plain.fused());
  const auto head = trainable(shard<D, Other>(detach(plain.weight), 0));
  const auto hidden = replicate<D, Other>(detach(plain.hidden));
  const auto labels = replicate<D, Other>(plain.labels);
  for (int i = 0; i < 2; ++i)
    backward(
        sum_on<Other>(linear_cross_entropy(hidden, head, labels, {.accumulate_into_grad = true})));
  CHECK(relative_error(numbers_of(join_on<D>(head.grad()), 2), numbers_of(plain.weight.grad())) <
        1e-5);

  check_usage_error([&] { linear_cross_entropy(hidden, shard(head, 1), labels); }, {"axis 0"});
  check_usage_error([&] { cross_entropy(shard<D, Other>(plain.logits(), 0), labels); },
                    {"last axis"});
  const auto bad = linear_cross_entropy(hidden, head, labels * 0 + 300);
  check_mentions(message_of([&] { to_scalar(sum_on<D>(bad)); }), {"300"});
  message_of([] { synchronize<Other>(); });  // each shard has met it
}
