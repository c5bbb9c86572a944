// The settings that a job's planner chooses by itself.
#include <berth/models/families/llama.hpp>
#include <berth/train/training_job.hpp>

#include <nlohmann/json.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

/// Eight blocks of 416 MiB, and two ends of 1,002 MiB, with sequences of 2,048 tokens.
training_job job_of(std::int64_t sequences, training_options options = {}) {
  const nlohmann::json config{{"model_type", "llama"},   {"vocab_size", 128256},
                              {"hidden_size", 4096},     {"intermediate_size", 14336},
                              {"num_hidden_layers", 8},  {"num_attention_heads", 32},
                              {"num_key_value_heads", 8}};
  const std::vector<std::int32_t> ids(2048);
  token_dataset rows;
  for (std::int64_t i = 0; i < sequences; ++i) rows.add({ids, ids});
  options.batch.size = sequences;
  options.output = nullptr;
  return {
      decoder_weights<llama_family>(config, 0), {.lora = lora_options{}}, std::move(rows), options};
}

std::vector<std::size_t> gpus(std::size_t count, double gib) {
  return std::vector(count, static_cast<std::size_t>(gib * (1 << 30)));
}

}  // namespace

TEST_CASE("with less and less memory, the plan takes the cheapest settings that fit") {
  training_job job = job_of(4);
  const auto chosen = [&](double gib) {
    const job_forecast found = job.forecast(gpus(1, gib), dtype::bf16);
    INFO(to_string(found.plan));
    CHECK(found.plan.fits());
    return std::to_string(found.micro_batches) + found.switched_on;
  };
  CHECK(chosen(80) == "1");
  CHECK(chosen(12) == "2");
  CHECK(chosen(9) == "4");
  // A group hides the weights' copies, and recomputing would cost half as much again.
  CHECK(chosen(7).ends_with(" offload weights"));
  CHECK(chosen(80) == "1");  // no choice is left over from the earlier forecasts

  const job_forecast refused = job.forecast(gpus(1, 3), dtype::bf16);
  CHECK_FALSE(refused.plan.fits());
  check_mentions(refused.switched_on, {"offload weights"});
}

TEST_CASE("the plan keeps what is given or forbidden") {
  const job_forecast given = job_of(4, {.micro_batches = 1, .automatic = {.offloading = false}})
                                 .forecast(gpus(1, 11), dtype::bf16);
  CHECK(given.plan.fits());
  CHECK(given.micro_batches == 1);
  CHECK(given.switched_on == " recompute");
  const job_forecast forbidden =
      job_of(4, {.micro_batches = 1, .automatic = {.recompute = false, .offloading = false}})
          .forecast(gpus(1, 11), dtype::bf16);
  CHECK_FALSE(forbidden.plan.fits());
  CHECK(forbidden.switched_on.empty());
  check_mentions(forbidden.advice, {"recompute", "micro_batches 4"});
}

TEST_CASE("with memory to spare, the plan takes a split head and more micro-batches for speed") {
  const job_forecast found =
      job_of(64, {.automatic = {.split_head = true}}).forecast(gpus(4, 80), dtype::bf16);
  CHECK(found.switched_on == " split_head");
  CHECK(found.micro_batches > 16);
  CHECK(found.plan.blocks() == std::vector<std::int64_t>(4, 2));
  CHECK(job_of(64).forecast(gpus(4, 80), dtype::bf16).switched_on.empty());
}
