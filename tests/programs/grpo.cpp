// grpo's files and flags. tests/reference holds its gradients against PyTorch's.
#include "support/program.hpp"

using namespace testing;

namespace {

struct grpo_run : scratch_folder {
  explicit grpo_run(const char* line_end = "\n") {
    std::ofstream(data()) << R"({"input_ids":[1,5,9],"group":0,"reward":1})" << line_end
                          << R"({"input_ids":[1,7,3],"group":0,"reward":0})" << line_end;
  }

  std::filesystem::path data() const { return path() / "data.jsonl"; }

  outcome attempt(const words& more) const {
    const char* program = BERTH_EXAMPLES_BUILD_DIR "/grpo";
    const words start{program,    "--model", fixtures() / "models/nf4-double", "--data", data(),
                      "--device", "cpu:0"};
    return running_program(start + more).wait();
  }
};

}  // namespace

TEST_CASE("grpo takes the same steps with any line ending") {
  const outcome plain = grpo_run().attempt({"--steps", "2"});
  check_mentions(plain.out, {"step 2: loss"});
  for (const char* line_end : {"\r\n", "\r"})
    CHECK(grpo_run(line_end).attempt({"--steps", "2"}).out == plain.out);
}

TEST_CASE("grpo refuses bad flags in one line, and keeps its input") {
  const grpo_run run;
  const std::string before = contents_of(run.data());
  check_refusal(run.attempt({"--gradients", run.data()}), {"--gradients", "data.jsonl"});
  CHECK(contents_of(run.data()) == before);
  check_refusal(
      run.attempt({"--out", run.path(), "--gradients", run.path() / "adapter_model.safetensors"}),
      {"--gradients", "adapter_model"});
  check_refusal(run.attempt({"--steps", "-3"}), {"--steps"});
  check_refusal(run.attempt({"--no-such-flag"}), {"--no-such-flag"});
}

TEST_CASE("grpo goes on from its own adapter, and replaces its own gradients") {
  const grpo_run run;
  const words outputs{"--steps", "1", "--out", run.path(), "--gradients", run.path() / "gradients"};
  REQUIRE(run.attempt(outputs).code == 0);
  const std::string first = contents_of(run.path() / "gradients");
  CHECK(run.attempt(outputs + words{"--adapter", run.path()}).code == 0);
  CHECK(contents_of(run.path() / "gradients") != first);
}

TEST_CASE("grpo stops at a loss that is not finite, and saves nothing") {
  const grpo_run run;
  check_refusal(run.attempt({"--lr", "1e38", "--out", run.path() / "out"}), {"not finite"});
  CHECK(std::filesystem::is_empty(run.path() / "out"));
}
