// The family of docs/families.md, from outside the library, against transformers.
#include <berth/berth.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/families.hpp>
#include <berth/models/generate.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <generation/scoring.hpp>
#include <parallel/llama_run.hpp>

#include "outside/olmo2.hpp"

using namespace berth;
using outside::olmo2;

TEST_CASE("a family from outside the library has the loss and gradient of transformers") {
  const auto folder = testing::fixtures() / "models/olmo2";
  const auto expected = nlohmann::json::parse(std::ifstream(folder / "expected.json"));
  const std::vector<std::int32_t> ids = expected["input_ids"];

  const decoder_weights<olmo2> weights = checkpoint(folder);
  const decoder<olmo2, float, cpu<0>, cpu<1>> model(weights, {.full = true, .recompute = true});

  const auto loss =
      model.make_pipeline().train({pack_rows<cpu<0>>(std::vector<token_row>{{ids, ids}})});
  CHECK(std::abs(to_scalar(loss) - expected["loss"].get<double>()) < 1e-5);
  CHECK(to_scalar(clip_grad_norm<cpu<0>>(model.parameters(), 1)) ==
        doctest::Approx(expected["grad_norm"].get<double>()).epsilon(1e-5));
}

TEST_CASE("a family from outside the library is quantized, adapted and planned") {
  using known_families = one_of<any_family, olmo2>;

  auto config = checkpoint(testing::fixtures() / "models/olmo2").config();
  config.update({{"vocab_size", 100}, {"hidden_size", 64}, {"intermediate_size", 192}});
  const decoder_weights<known_families> weights(config, 1, quant_format::nf4);
  CHECK(weights.lora_targets() == lora_options::all_projections());
  CHECK(weights.is_quantized("model.layers.1.mlp.up_proj.weight"));
  for (const bool recompute : {false, true}) {
    testing::check_estimate<float, cpu<0>, cpu<1>>(
        "olmo2", weights, {.lora = lora_options{.dropout = 0.1}, .recompute = recompute},
        {{80, 48}, {100}}, 1.3);
  }
}

TEST_CASE("a family from outside the library generates") {
  const decoder<olmo2, float, cpu<0>, cpu<1>> model(
      checkpoint(testing::fixtures() / "models/olmo2"));
  CHECK(testing::sampler_error<cpu<0>>(model, {{5, 9, 2}, {7}}, {.new_tokens = 6}) < 1e-4);
}
