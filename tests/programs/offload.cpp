// The training programs with --offload.
#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

const words both{"--offload", "weights,activations"};

}  // namespace

DEVICE_TEST("the fixtures hold with offloading, final weights included") {
  const std::vector<words> layouts{
      devices<D>(1) + words{"--offload", "weights", "--micro-batches", "3"},
      devices<D>(1) + words{"--offload", "activations"},
      devices<D>(2) + both + words{"--micro-batches", "5"}};
  for (const char* name : {"llama-bf16", "llama-tied-full", "nf4-double", "qwen3-moe-fp8"}) {
    for (const words& layout : layouts) {
      INFO(std::string(name), " on ", layout[1], " with ", layout[3]);
      const fixture_run run(name);
      check_steps(run.train(eight_steps + layout), run.expected["steps"]);
      if (!run.expected["final"].is_null()) CHECK(final_weight_error(run) < 1e-3);
    }
  }
}

DEVICE_TEST("offloading changes no step in f16") {
  for (const char* name : {"llama-tied", "nf4-double"}) {
    const words flags = eight_steps + devices<D>(1) +
                        words{"--dtype", "f16", "--recompute", "--micro-batches", "2"};
    check_steps(fixture_run(name).train(flags + both), fixture_run(name).train(flags));
  }
}

DEVICE_TEST("a run that is killed resumes with offloading, or without it") {
  for (const auto& [before, after] : {std::pair(both, words{}), {words{}, both}}) {
    const fixture_run run("nf4-double"), whole("nf4-double");
    const words flags = devices<D>(1) + words{"--no-shuffle", "--save-every", "1", "--resume"};
    running_program first(run.command(flags + before + words{"--steps", "100000"}));
    run.await_step(3);
    first.stop(SIGKILL);
    const words steps{"--steps", std::to_string(run.log().size() + 2)};
    const outcome resumed = run.attempt(flags + after + steps);
    check_mentions(resumed.out, {"resuming after step"});
    check_steps(run.log(), whole.train(flags + steps));
  }
}

DEVICE_TEST("dpo and grpo take the same steps with offloading") {
  const scratch_folder folder;
  const fs::path log = folder.path() / "log", groups = folder.path() / "groups";
  std::ofstream(groups) << R"({"input_ids":[1,5,9],"group":0,"reward":1})" << "\n"
                        << R"({"input_ids":[1,7,3],"group":0,"reward":0})" << "\n";
  for (const words& program : {dpo + words{"--data", fixtures() / "dpo/qwen3/data.jsonl"},
                               grpo + words{"--data", groups}}) {
    const auto norms_with = [&](const words& more) {
      output_of(program + devices<D>(1) + more +
                words{"--model", fixtures() / "models/qwen3", "--dtype", "f32", "--quantize", "off",
                      "--steps", "3", "--lr", "1e-3", "--micro-batches", "2", "--log", log});
      return column_of(json_lines(log), "grad_norm");
    };
    CHECK(relative_error(norms_with(both), norms_with({})) < 1e-4);
  }
}

TEST_CASE("the plan shows what is offloaded, and --offload takes only its two words") {
  const fixture_run run("llama-tied");
  check_mentions(run.attempt(both + words{"--steps", "1", "--micro-batches", "2"}).out,
                 {"streamed", "offloaded to the host", "2 micro-batches pass each block together"});
  check_mentions(fixture_run("llama-tied-full").attempt(both + words{"--steps", "1"}).out,
                 {"--offload weights has no effect"});
  for (const char* list : {"optimizer", "weights,optimizer", "all"})
    check_refusal(run.attempt({"--offload", list}), {"--offload", "weights", "activations"});
}
