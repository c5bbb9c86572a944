// Generation on simulated GPUs. Each case runs in a process of its own.
#include <generation/scoring.hpp>
#include <parallel/llama_run.hpp>
#include <simulator/simulator.hpp>

using namespace berth;
using namespace testing;

namespace {

using on_eight =
    decoder<llama_family, bf16, gpu<0>, gpu<1>, gpu<2>, gpu<3>, gpu<4>, gpu<5>, gpu<6>, gpu<7>>;

decoder_weights<llama_family> tiny(bool tied) {
  return {llama_json(1, {{"tie_word_embeddings", tied}, {"num_hidden_layers", 8}}), 1,
          quant_format::nf4};
}

}  // namespace

TEST_CASE("decoding over 8 GPUs makes no wrong-GPU call and does not wait for each token") {
  simulator::run_kernels(false);
  const prompt_list prompts = made_up_prompts({3, 5, 1, 4, 2, 6, 3, 3});
  for (const bool tied : {false, true}) {
    const on_eight model(tiny(tied), {.lora = lora_options{.rank = 2}});
    const auto waits_for = [&](std::int64_t tokens) {
      const long before = simulator::host_waits();
      const float penalty = tied ? 1.5F : 1;
      generate(
          model, prompts,
          {.new_tokens = tokens, .samples = 2, .sampling = {1}, .repetition_penalty = penalty});
      return simulator::host_waits() - before;
    };
    waits_for(2);  // the first tests the links, which waits
    const long copies = simulator::peer_copies();
    CHECK(waits_for(20) == waits_for(2));
    CHECK(simulator::peer_copies() >= copies + 8L * 7 * 22);  // a group for each GPU
  }
  CHECK(simulator::take_violations().empty());
  CHECK(simulator::gpus_with_context().size() == 8);
}

TEST_CASE("8 GPUs generate what one does") {
  const prompt_list prompts = made_up_prompts({3, 1, 2});
  const generation_options options{.new_tokens = 3, .sampling = {1}, .batch = 1};
  const auto want = generate(decoder<llama_family, bf16, gpu<0>>(tiny(true)), prompts, options);
  const auto got = generate(on_eight(tiny(true)), prompts, options);
  CHECK(tokens_of(got) == tokens_of(want));
  CHECK(got[2].log_probs == want[2].log_probs);
}
