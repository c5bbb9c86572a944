// The models' objective, wherever a program may put it.
#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class D>
token_batch<D> four_tokens() {
  const std::vector<std::int32_t> ids{5, 1, 4, 2};
  const std::vector<token_row> rows{{ids, ids}};
  return pack_rows<D>(rows);
}

}  // namespace

DEVICE_TEST("next_token_loss may be scaled, or only read") {
  const auto hidden = random_normal<float, D>({4, 8}, 1);
  const auto head = trainable(random_normal<float, D>({6, 8}, 2));
  const auto loss = [&] {
    return next_token_loss{}(hidden, output_head<float, D>{weight<float, D>(head)},
                             four_tokens<D>());
  };
  CHECK(to_scalar(loss()) > 0);
  CHECK(values_of(head.grad()) == std::vector<double>(48, 0));
  CHECK(gradient_error([&] { return loss() * 0.25F; }, head) < 1e-3);
}

DEVICE_TEST("only a pipeline that ends in next_token_loss does without the head's second buffer") {
  const decoder<llama_family, float, D> model(checkpoint(fixtures() / "models/llama-bf16"),
                                              {.full = true});
  const parameter head = model.parameters().back();
  const std::vector batches{four_tokens<D>()};
  const auto twice = [&](const auto& steps) {
    for (const parameter& each : model.parameters()) each.as<float, D>().zero_grad();
    steps.train(batches);
    reset_peak_memory<D>();
    steps.train(batches);
    return std::pair(memory_usage<D>().peak, doubles(head.gradient()));
  };
  const auto [lean_peak, whole] = twice(model.make_pipeline());
  std::vector<double> half = whole;
  for (double& value : half) value /= 2;

  const auto [peak, by_stage] =
      twice(model.make_pipeline().then([](const tensor<float, D>& loss) { return loss * 0.5F; }));
  CHECK(relative_error(by_stage, half) < 1e-6);
  CHECK(lean_peak + sizeof(float) * whole.size() / 2 < peak);
  const auto halved = [](const auto&... all) { return next_token_loss{}(all...) * 0.5F; };
  CHECK(relative_error(twice(model.make_pipeline(halved)).second, half) < 1e-6);
}
