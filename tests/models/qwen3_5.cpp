// Qwen3.5's recurrent layers in 16 bits, which its float fixtures leave open.
#include <berth/models/families.hpp>

#include "generation/scoring.hpp"
#include "parallel/llama_run.hpp"

using namespace berth;
using namespace testing;

namespace {

using any_weights = decoder_weights<any_family>;

/// With a loss scale, as f16 trains.
template <class T, class D>
std::vector<double> gradients_in(const any_weights& weights) {
  const decoder<any_family, T, D> model(weights, {.full = true});
  const auto scaled = [](const auto& hidden, const auto& head, const auto& batch) {
    return 256 * next_token_loss{}(hidden, head, batch);
  };
  model.make_pipeline(scaled).train(made_up_batches<D>({{70, 5}}));
  std::vector<double> all;
  for (const parameter& each : model.parameters()) {
    if (each.name().find("linear_attn") == std::string::npos) continue;
    for (const float value : each.gradient()) all.push_back(value);
  }
  return all;
}

}  // namespace

DEVICE_TEST("Qwen3.5 trains and generates in 16 bits as it does in float") {
  const any_weights weights = checkpoint(fixtures() / "models/qwen3.5-full");
  const auto want = gradients_in<float, cpu<0>>(weights);
  CHECK(relative_error(gradients_in<bf16, D>(weights), want) < 5e-2);
  CHECK(relative_error(gradients_in<f16, D>(weights), want) < 6e-3);
  const generation_options options{.new_tokens = 3, .samples = 2, .sampling = {1}};
  CHECK(sampler_error<D>(decoder<any_family, bf16, D>(weights), {{3, 4}, {5}}, options) < 0.05);
  CHECK(sampler_error<D>(decoder<any_family, f16, D>(weights), {{3, 4}, {5}}, options) < 0.01);
}
