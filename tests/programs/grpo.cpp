// grpo's files and flags. tests/reference holds its gradients against PyTorch's.
#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

struct grpo_run : scratch_folder {
  explicit grpo_run(const char* line_end = "\n") {
    std::ofstream(data()) << R"({"input_ids":[1,5,9],"group":0,"reward":1})" << line_end
                          << R"({"input_ids":[1,7,3],"group":0,"reward":0})" << line_end;
  }

  std::filesystem::path data() const { return path() / "data.jsonl"; }

  outcome attempt(const words& more) const { return running_program(command(more)).wait(); }

  words command(const words& more) const {
    const words start{"--model", fixtures() / "models/nf4-double", "--data", data(), "--devices",
                      "cpu:0"};
    return grpo + start + more;
  }
};

}  // namespace

TEST_CASE("grpo takes the same steps with any line ending") {
  const auto steps = [](const char* line_end) {
    const std::string said = grpo_run(line_end).attempt({"--steps", "2"}).out;
    const std::size_t first = said.find("step 1: loss");
    return said.substr(first, said.find('\n', said.find("step 2: loss")) - first);
  };
  check_mentions(steps("\n"), {"step 2: loss"});
  for (const char* line_end : {"\r\n", "\r"}) CHECK(steps(line_end) == steps("\n"));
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
  check_refusal(run.attempt({"--device", "cpu:0"}), {"--device"});
}

TEST_CASE("grpo on given completions takes the same steps when it is split, and evaluates") {
  const grpo_run run;
  const auto log_with = [&](const words& more) {
    output_of(run.command(more + words{"--lr", "1e-3", "--log", run.path() / "log"}));
    return json_lines(run.path() / "log");
  };
  const auto want = column_of(log_with({}), "loss");
  const auto got =
      log_with({"--devices", "cpu:0,cpu:1", "--eval", run.data(), "--eval-every", "1"});
  CHECK(largest_error(column_of(got, "loss"), want) < 1e-5);
  // Each step is on all completions, so an evaluation gives the next step's loss.
  CHECK(got.at(2)["eval_loss"].get<double>() == doctest::Approx(want.at(3)));
}

TEST_CASE("grpo goes on from its own adapter, and replaces its own gradients") {
  const grpo_run run;
  const words outputs{"--steps", "1", "--out", run.path(), "--gradients", run.path() / "gradients"};
  REQUIRE(run.attempt(outputs).code == 0);
  const std::string first = contents_of(run.path() / "gradients");
  const std::string adapter = contents_of(run.path() / "adapter_model.safetensors");
  CHECK(run.attempt(outputs + words{"--adapter", run.path()}).code == 0);
  CHECK(contents_of(run.path() / "gradients") != first);
  CHECK(contents_of(run.path() / "earlier-1/adapter_model.safetensors") == adapter);
}

TEST_CASE("grpo stops at a loss that is not finite, and keeps those weights apart") {
  const grpo_run run;
  check_refusal(run.attempt({"--lr", "1e38", "--out", run.path() / "out"}), {"not finite"});
  CHECK_FALSE(exists(run.path() / "out/adapter_model.safetensors"));
}

TEST_CASE("grpo on given completions saves on Ctrl-C, and resumes as an unbroken run") {
  const grpo_run run;
  const fs::path log = run.path() / "log", parted = run.path() / "a", whole = run.path() / "b";
  const words start{"--adapter", fixtures() / "train/nf4-double/adapter", "--lr", "1e-3"};
  running_program program(
      run.command(start + words{"--steps", "1000000", "--out", parted, "--log", log}));
  REQUIRE(eventually([&] { return exists(log) && file_size(log) > 0; }));
  CHECK(program.stop(SIGINT).code == 130);
  const words longer{"--steps", std::to_string(std::ranges::count(contents_of(log), '\n') + 2)};
  check_mentions(output_of(run.command(start + longer + words{"--out", parted, "--resume"})),
                 {"resuming after step"});
  output_of(run.command(start + longer + words{"--out", whole}));
  CHECK(contents_of(parted / "adapter_model.safetensors") ==
        contents_of(whole / "adapter_model.safetensors"));
}
