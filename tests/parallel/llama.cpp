// A Llama split over devices: its gradients, and its memory against the plan.
#include "llama_run.hpp"

using namespace berth;
using namespace testing;

TEST_CASE("a split Llama has the loss and gradients of a whole one") {
  using loader =
      llama_run<cpu<0>> (*)(const decoder_weights<llama_family>&, const decoder_options&);
  const loader whole = &load_llama<float, cpu<0>>;
  const loader three = &load_llama<float, cpu<0>, cpu<1>, cpu<2>>;
  const std::vector<std::pair<loader, std::vector<std::int64_t>>> splits{
      {whole, {8}},
      {&load_llama<float, cpu<0>, cpu<1>>, {3, 5}},
      {three, {2, 5, 1}},
      {three, {0, 8, 0}},
      {three, {4, 0, 4}},
      {&load_llama<float, cpu<0>, cpu<1>, cpu<2>, cpu<3>>, {}},
      {&load_llama<float, cpu<0>, cpu<1>, cpu<2>, cpu<3>, cpu<4>, cpu<5>, cpu<6>, cpu<7>>, {}}};
  // The sequence of one token has nothing to predict.
  const auto uneven = made_up_batches<cpu<0>>({{9, 2}, {1}, {17}, {3, 4, 5}, {2}});
  const auto single = made_up_batches<cpu<0>>({{9, 2, 1, 17, 3, 4, 5, 2}});
  for (const bool tied : {false, true}) {
    const decoder_weights<llama_family> weights(llama_json(1, {{"tie_word_embeddings", tied}}), 7);
    for (decoder_options options :
         {decoder_options{.full = true},
          decoder_options{.lora = lora_options{.rank = 2, .dropout = 0.25}}}) {
      const auto plain = whole(weights, options);
      const double loss = to_scalar(plain.pipeline.train(single));
      for (const auto& [load, blocks] : splits) {
        options.blocks = blocks;
        options.recompute = !options.recompute;
        INFO("tied ", tied, ", full ", options.full, ", split ", &blocks - &splits[0].second);
        const auto split = load(weights, options);
        double forward = 0;
        for (const auto& part : split.pipeline.forward(uneven)) forward += to_scalar(part);
        CHECK(relative_error({forward}, {loss}) < 1e-6);
        CHECK(relative_error({to_scalar(split.pipeline.train(uneven))}, {loss}) < 1e-6);
        REQUIRE(split.parameters.size() == plain.parameters.size());
        double worst = 0;
        for (std::size_t i = 0; i < plain.parameters.size(); ++i) {
          worst = std::max(worst, relative_error(doubles(split.parameters[i].gradient()),
                                                 doubles(plain.parameters[i].gradient())));
        }
        CHECK(worst < 1e-5);
      }
    }
  }
}

TEST_CASE("a Llama's planned memory is never below its peak, and not far above") {
  const row_lengths lengths(5, {80, 48});
  const decoder_options adapted{.lora = lora_options{.rank = 4}};
  const auto on_three = [&](const char* name, const decoder_weights<llama_family>& weights,
                            const decoder_options& options) {
    check_estimate<float, cpu<0>, cpu<1>, cpu<2>>(name, weights, options, lengths, 1.3);
  };
  const decoder_weights<llama_family> untied(llama_json(4), 1);
  const decoder_weights<llama_family> tied(llama_json(4, {{"tie_word_embeddings", true}}), 1);
  on_three("adapter", untied, adapted);
  on_three("full", untied, {.full = true});
  on_three("tied and full", tied, {.full = true});
  on_three("recomputed", tied, {.lora = adapted.lora, .recompute = true});
  on_three("two targets", untied, {.lora = lora_options{.targets = {"q_proj", "v_proj"}}});
  on_three("quantized, with dropout", {llama_json(4), 1, quant_format::nf4},
           {.lora = lora_options{.dropout = 0.1}});
  check_estimate<float, cpu<0>>("one long row", tied, adapted, {{500}}, 1.3);
  check_estimate<float, cpu<0>>("one long row, recomputed", tied, {.full = true, .recompute = true},
                                {{500}}, 1.3);
  for (const char* name : {"qwen2", "qwen3", "nf4-double", "int8", "fp8-block"}) {
    const decoder_weights<llama_family> stored(checkpoint(fixtures() / "models" / name));
    check_estimate<float, cpu<0>>(name, stored, adapted, {{40, 24}, {64}}, 1.3);
    check_estimate<float, cpu<0>, cpu<1>>(name, stored, {.lora = adapted.lora, .recompute = true},
                                          {{2}}, 1.3);
  }
  check_estimate<float, cpu<0>>(
      "quantized while loading",
      decoder_weights<llama_family>(
          checkpoint(fixtures() / "models/llama-bf16", {.quantize = quant_format::int8})),
      adapted, {{2}}, 1.3);
}
