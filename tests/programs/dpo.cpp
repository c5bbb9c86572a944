// The dpo example against PyTorch's steps on the same pairs.
#include "finetune.hpp"

using namespace testing;

namespace {

struct dpo_run : fixture_run {
  dpo_run() : fixture_run("qwen3"), pairs(fixtures() / "dpo/qwen3") {
    expected = json::parse(contents_of(pairs / "expected.json"));
  }

  outcome run(const words& more, const fs::path& data = {}) const {
    const words start{fs::path(BERTH_EXAMPLES_BUILD_DIR) / "dpo",
                      "--model",
                      fixtures() / "models/qwen3",
                      "--data",
                      data.empty() ? pairs / "data.jsonl" : data,
                      "--adapter",
                      folder / "adapter",
                      "--batch",
                      expected["batch_size"].dump(),
                      "--beta",
                      expected["beta"].dump(),
                      "--lr",
                      expected["lr"].dump(),
                      "--no-shuffle",
                      "--log",
                      log_file(),
                      "--out",
                      out()};
    return running_program(start + more).wait();
  }

  std::vector<json> steps(const words& more) const {
    const outcome result = run(more);
    REQUIRE_MESSAGE(result.code == 0, result.error);
    return log();
  }

  fs::path pairs;
};

}  // namespace

DEVICE_TEST("dpo takes PyTorch's steps on one device, and when it resumes on two") {
  const dpo_run whole;
  const words eight{"--steps", "8", "--dtype", "f32"};
  check_steps(whole.steps(eight + devices<D>(1)), whole.expected["steps"]);
  const fs::path final = whole.pairs / "final_adapter.safetensors";
  CHECK(largest_error(weights_in(whole.out() / "adapter_model.safetensors", final),
                      weights_in(final, final)) < 1e-4);

  const dpo_run broken;
  broken.steps(words{"--steps", "3", "--dtype", "f32"} + devices<D>(1));
  check_steps(broken.steps(eight + devices<D>(2) + words{"--resume"}), whole.expected["steps"]);
}

DEVICE_TEST("dpo's loss scale leaves the loss and the gradient of f16 as they are") {
  const dpo_run run;
  const std::vector<json> steps =
      run.steps(words{"--steps", "8", "--dtype", "f16"} + devices<D>(2));
  // The first steps overflow, until the scale has fallen, and change no weight.
  CHECK(steps.at(0)["loss"].get<double>() ==
        doctest::Approx(run.expected["steps"][0]["loss"].get<double>()).epsilon(0.02));
  CHECK(steps.at(7)["grad_norm"].get<double>() > 1);
  CHECK(steps.at(7)["grad_norm"].get<double>() < 20);
}

TEST_CASE("dpo names the line of a row that is not in its pair") {
  const dpo_run run;
  std::ofstream(run.path() / "bad.jsonl") << R"({"input_ids":[1,2],"pair":0,"chosen":true})"
                                             "\n"
                                          << R"({"input_ids":[1,3],"pair":1,"chosen":false})"
                                             "\n";
  check_refusal(run.run({"--devices", "cpu:0"}, run.path() / "bad.jsonl"), {"line 2", "pair"});
}
