// The distill program.
#include "finetune.hpp"
#include "support/distillation.hpp"

using namespace testing;

namespace {

outcome distill(const distillation_run& run, const words& more) {
  return running_program(words{BERTH_EXAMPLES_BUILD_DIR "/distill"} + run.flags() + more).wait();
}

void distill_well(const distillation_run& run, const words& more) {
  const outcome result = distill(run, more);
  REQUIRE_MESSAGE(result.code == 0, result.error);
}

const words apart{"--devices", "cpu:0", "--teacher-devices", "cpu:1"};

}  // namespace

DEVICE_TEST("distill takes PyTorch's steps, and resumes on other devices") {
  const distillation_run whole, broken;
  distill_well(whole, devices<D>(1));
  whole.check_log();
  distill_well(broken, devices<D>(2) + words{"--teacher-devices", "cpu:2,cpu:3", "--steps=1",
                                             "--micro-batches=3", "--recompute"});
  distill_well(broken, devices<D>(3) + words{"--resume", "--split-head", "--steps=3"});
  distill_well(broken, apart + words{"--resume"});
  broken.check_log();
}

TEST_CASE("distill evaluates the divergence, which falls, with LoRA and quantized models") {
  const distillation_run run;
  const fs::path data = fixtures() / "train/llama-tied/data.jsonl";
  const words common = words{fs::path(BERTH_EXAMPLES_BUILD_DIR) / "distill",
                             "--teacher",
                             fixtures() / "models/llama-bf16",
                             "--teacher-quantize=nf4",
                             "--eval",
                             data,
                             "--log",
                             run.path() / "log"} +
                       apart;
  output_of(common + words{"--model", fixtures() / "models/nf4-double", "--data", data, "--steps=6",
                           "--eval-every=2", "--lr=3e-3", "--offload=weights", "--out",
                           run.path() / "out"});
  const std::vector<double> curve = run.logged("eval_loss");
  REQUIRE(curve.size() == 3);
  CHECK((curve[2] < curve[1] && curve[1] < curve[0]));
  output_of(common + words{"--model", run.path() / "out", "--eval-only"});
  CHECK(relative_error(run.logged("eval_loss"), {curve[2]}) < 1e-5);
}

TEST_CASE("distill refuses another vocabulary, and another teacher or loss on resuming") {
  const distillation_run run;
  check_refusal(distill(run, {"--teacher", fixtures() / "models/qwen2"}),
                {"qwen2", "another vocabulary", "llama-tied", "300 tokens, not 260"});
  for (const auto& [name, tokens] :
       {std::pair{"llama-tied", R"({"a": 0, "b": 1})"}, {"gemma2", R"({"a": 1, "b": 0})"}}) {
    fs::copy(fixtures() / "models" / name, run.path() / name);
    std::ofstream(run.path() / name / "tokenizer.json")
        << R"({"model": {"vocab": )" << tokens << "}}";
  }
  check_refusal(
      distill(run, {"--model", run.path() / "llama-tied", "--teacher", run.path() / "gemma2"}),
      {"another vocabulary", R"("a" is its token 1, not 0)"});
  check_refusal(distill(run, {"--beta=2"}), {"beta 2"});
  CHECK_FALSE(exists(run.path() / "out"));

  distill_well(run, apart + words{"--steps=1"});
  check_refusal(distill(run, {"--resume", "--temperature=3"}), {"temperature 2"});
  check_refusal(distill(run, {"--resume", "--teacher", fixtures() / "models/mistral"}),
                {"teacher"});
  check_refusal(distill(run, {"--teacher", run.path() / "gemma2", "--out", run.path() / "gemma2"}),
                {"gemma2"});
}

TEST_CASE("--detect-nan names the operation that a diverging run fails in") {
  const fixture_run run("llama-tied-full");
  const outcome result = run.attempt({"--steps", "3", "--lr", too_fast, "--detect-nan"});
  CHECK(result.code != 0);
  check_mentions(result.error, {"detect_nan", "gave a NaN", "cpu<0>"});
  const fixture_run sound("qwen3");
  check_steps(
      sound.train(eight_steps + words{"--detect-nan", "--recompute", "--devices", "cpu:0,cpu:1"}),
      sound.expected["steps"]);
}
