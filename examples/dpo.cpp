// Direct preference optimization, split over devices and on any number of ranks. The reference
// policy is the model at the start of the run. docs/finetune.md explains.
#include <berth/train/dpo.hpp>

#include <nlohmann/json.hpp>

#include "common/training.hpp"

using namespace berth;

int main(int argc, char** argv) try {
  examples::training_program program(
      {.name = "dpo",
       .description = "Trains a model to prefer each chosen answer to the rejected one after it.",
       .data = "Preference pairs, as prepare.py writes them",
       .examples = "Pairs",
       .alpha_per_rank = 1});
  float beta = 0.1F;
  program.flags.section("DPO");
  program.flags.number("--beta", beta, 0,
                       "Higher keeps the model closer to the reference (default 0.1)");
  if (!program.parse(argc, argv)) return 0;
  if (beta == 0) throw usage_error("--beta must be above 0");
  if (program.adapter.dropout.value_or(0) > 0)
    throw usage_error("--lora-dropout would have no effect: as in TRL, DPO applies no dropout");
  program.options.settings["--beta"] = nlohmann::json(beta).dump();

  program.open();
  auto [data, evaluation] = program.read(require_pairs);
  training_job job(program.weights(), program.trained, std::move(data), for_dpo(program.options),
                   std::move(evaluation));
  const decoder_handle model = program.load(job);
  return job.run(model, *dpo_task(job, model, beta));
} catch (const std::exception& error) {
  return examples::failed("dpo", error);
}
