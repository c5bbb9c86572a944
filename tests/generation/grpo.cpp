// `grpo_job` with a reward in C++. tests/programs runs it against steps on given completions.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>
#include <berth/train/grpo.hpp>

#include <nlohmann/json.hpp>

#include "scoring.hpp"

using namespace berth;
using namespace testing;

namespace {

std::vector<double> share_of_low_tokens(const token_dataset& /*prompts*/,
                                        std::span<const grpo_sample> samples) {
  std::vector<double> rewards;
  for (const grpo_sample& each : samples) {
    const auto low =
        std::ranges::count_if(each.tokens, [](std::int32_t token) { return token < 64; });
    rewards.push_back(static_cast<double>(low) / static_cast<double>(each.tokens.size()));
  }
  return rewards;
}

token_dataset rows_of(const std::vector<std::int64_t>& lengths) {
  token_dataset rows;
  for (const auto& prompt : made_up_prompts(lengths)) rows.add({prompt, prompt});
  return rows;
}

grpo_options short_samples(float beta = 0) {
  return {{.new_tokens = 6, .samples = 4, .sampling = {1}}, beta};
}

training_options quiet_steps(std::int64_t steps) {
  return {.batch = {.size = 3},
          .steps = steps,
          .optimizer = {.learning_rate = 1e-2},
          .output = nullptr};
}

}  // namespace

TEST_CASE("advantages are standardised rewards, and exactly 0 for equal ones") {
  const double spread = std::sqrt(7.0) + 1e-4;
  CHECK(largest_error(doubles(group_advantages(std::vector{1.0, 2.0, 6.0})),
                      {-2 / spread, -1 / spread, 3 / spread}) < 1e-6);
  CHECK(group_advantages(std::vector{0.1, 0.1, 0.1}) == std::vector<float>(3));
  CHECK(group_advantages(std::vector{5.0}) == std::vector<float>(1));
  CHECK(largest_error(doubles(group_advantages(std::vector{no_reward, 1.0, 2.0, 6.0})),
                      {0, -2 / spread, -1 / spread, 3 / spread}) < 1e-6);
  CHECK(group_advantages(std::vector{no_reward, no_reward}) == std::vector<float>(2));
}

TEST_CASE("GRPO's planned memory is never below its peak") {
  for (const char* name : {"gemma2", "llama-bf16", "qwen3.5-moe"}) {
    const decoder_weights<any_family> weights = checkpoint(fixtures() / "models" / name);
    for (const bool full : {false, true}) {
      INFO(std::string(name), full ? ", full" : "");
      const std::vector before{memory_usage<cpu<0>>().in_use, memory_usage<cpu<1>>().in_use};
      reset_peak_memory<cpu<0>>();
      reset_peak_memory<cpu<1>>();
      const auto job_within = [&](std::vector<std::size_t> limits) {
        training_options options = quiet_steps(2);
        options.split = std::vector<std::int64_t>{1, weights.config().blocks - 1};
        options.memory_limits = std::move(limits);
        options.micro_batches = 4;
        options.automatic.recompute = false;
        return grpo_job(weights,
                        {.lora = full ? std::nullopt : std::optional(lora_options{}), .full = full},
                        rows_of({39, 40, 39}), short_samples(0.1F), options, rows_of({8}));
      };
      grpo_job job = job_within({});
      const decoder<any_family, float, cpu<0>, cpu<1>> model(weights,
                                                             job.plan<cpu<0>, cpu<1>>(dtype::f32));
      CHECK(job.run(model, share_of_low_tokens) == 0);
      const std::vector peaks{memory_usage<cpu<0>>().peak - before[0],
                              memory_usage<cpu<1>>().peak - before[1]};
      for (const std::size_t d : {0UL, 1UL}) {
        std::vector<std::size_t> limits(2, 1 << 30);
        limits[d] = peaks[d] - 1;
        check_mentions(
            message_of<out_of_memory>([&] { job_within(limits).plan<cpu<0>, cpu<1>>(dtype::f32); }),
            {"does not fit", "longest prompt, which has 40 (row 1)"});
      }
    }
  }
}

TEST_CASE("a reward that fails stops the run with its cause, and the last checkpoint stays") {
  const decoder_weights<any_family> weights = checkpoint(fixtures() / "models/llama-tied");
  const auto failure_of = [&](const std::function<void(std::vector<double>&)>& spoil) {
    const scratch_folder folder;
    training_options options = quiet_steps(5);
    options.out = folder.path();
    options.save_every = 2;
    grpo_job job(weights, {.lora = lora_options{}}, rows_of({3, 5, 4}), short_samples(), options);
    const decoder<any_family, float, cpu<0>> model(weights, job.plan<cpu<0>>(dtype::f32));
    int step = 0;
    const std::string message = message_of([&] {
      job.run(model, [&](const token_dataset& prompts, std::span<const grpo_sample> samples) {
        std::vector<double> rewards = share_of_low_tokens(prompts, samples);
        if (++step == 4) spoil(rewards);
        return rewards;
      });
    });
    CHECK(training_state(folder.path() / "training_state.safetensors").note("step") == "2");
    return message;
  };
  CHECK(failure_of([](auto&) { throw std::runtime_error("no judge"); }) == "no judge");
  check_mentions(failure_of([](auto& rewards) { rewards.pop_back(); }), {"11 rewards for 12"});
  check_mentions(failure_of([](auto& rewards) { rewards[5] = NAN; }), {"row ", "reward nan"});
}

TEST_CASE("grpo_job refuses settings with which it could not learn") {
  const decoder_weights<any_family> weights = checkpoint(fixtures() / "models/llama-tied");
  const auto refuses = [&](const decoder_options& model, const grpo_options& grpo,
                           const char* words) {
    check_usage_error(
        [&] { const grpo_job job(weights, model, rows_of({3}), grpo, quiet_steps(1)); }, {words});
  };
  refuses({.full = true}, {{.samples = 2, .sampling = {1}, .repetition_penalty = 2}}, "penalty");
  refuses({.full = true}, {.generation = {.samples = 4}}, "temperature");
  refuses({.full = true}, {.generation = {.sampling = {1}}}, "2 samples");
  refuses({}, short_samples(), "nothing to train");
}

TEST_CASE("a job without a folder of its own saves into its fallback once it has lasted") {
  const decoder_weights<any_family> weights = checkpoint(fixtures() / "models/llama-tied");
  for (const bool lasts : {false, true}) {
    const scratch_folder folder;
    training_options options = quiet_steps(2);
    options.fallback_out = folder.path() / "new";
    options.fallback_seconds = lasts ? 0 : 1e6;
    grpo_job job(weights, {.lora = lora_options{}}, rows_of({3}), short_samples(), options);
    const decoder<any_family, float, cpu<0>> model(weights, job.plan<cpu<0>>(dtype::f32));
    CHECK(job.run(model, share_of_low_tokens) == 0);
    REQUIRE(exists(options.fallback_out) == lasts);
    if (lasts)
      CHECK(training_state(options.fallback_out / "training_state.safetensors").note("step") ==
            "2");
  }
}
