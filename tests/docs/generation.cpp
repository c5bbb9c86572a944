// The snippets of docs/generation.md and docs/grpo.md. They are compiled and not run:
// tests/generation tests what they do.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>
#include <berth/train/grpo.hpp>

using namespace berth;

inline void generating(const decoder_weights<any_family>& weights, const prompt_list& prompts) {
  const decoder<any_family, bf16, gpu<0>, gpu<1>> model(weights);
  const std::vector<completion> answers =
      generate(model, prompts,
               {.new_tokens = 200,
                .sampling = {.temperature = 0.7F, .top_p = 0.9F},
                .stop_tokens = stop_tokens_of(weights)});
}

inline void caching(const tensor<bf16, gpu<1>>& q, const tensor<bf16, gpu<1>>& k,
                    const tensor<bf16, gpu<1>>& v, const tensor<bf16, gpu<1>>& next_q,
                    const tensor<bf16, gpu<1>>& next_k, const tensor<bf16, gpu<1>>& next_v) {
  const decoding scope;
  const key_value_cache<gpu<1>> cache({.prompts = {12, 30}, .samples = 4, .steps = 100});
  cached_attention(q, k, v, cache, {.lengths = {12, 30}});  // 42 tokens: both prompts
  cached_attention(next_q, next_k, next_v, cache);          // 8 tokens: one for each sequence
}

inline int teaching(const decoder_weights<any_family>& weights, const token_dataset& prompts) {
  const auto brevity = [](const token_dataset& /*prompts*/, std::span<const grpo_sample> samples) {
    std::vector<double> rewards;
    for (const grpo_sample& each : samples) rewards.push_back(each.stopped ? 1 : 0);
    return rewards;
  };
  grpo_options grpo;
  grpo.generation.stop_tokens = stop_tokens_of(weights);
  grpo_job job(weights, {.lora = lora_options{}}, prompts, grpo, {.steps = 100, .out = "adapter"});
  const decoder<any_family, bf16, gpu<0>, gpu<1>> model(weights,
                                                        job.plan<gpu<0>, gpu<1>>(dtype::bf16));
  return job.run(model, brevity);
}
