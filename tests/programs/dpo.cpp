// The dpo example against PyTorch's steps on the same pairs.
#include "finetune.hpp"
#include "support/prompts.hpp"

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

DEVICE_TEST("dpo takes the same steps with a split head, and resumes with its reference") {
  const dpo_run run;
  const words split = devices<D>(3) + words{"--split-head", "--dtype", "f32", "--resume"};
  check_steps(run.steps(split + words{"--steps", "8"}), run.expected["steps"]);

  // With --full the reference policy is a copy, which has the head's shards too.
  const auto in_full = [&](const fixture_run& own, const words& more) {
    output_of(dpo +
              words{"--model", fixtures() / "models/qwen3", "--data", run.pairs / "data.jsonl",
                    "--full", "--lr", "1e-3", "--batch", "2", "--dtype", "f32", "--log",
                    own.log_file(), "--out", own.out(), "--resume"} +
              more);
    return own.log();
  };
  const fixture_run whole("qwen3"), parted("qwen3");
  in_full(parted, split + words{"--steps", "1"});
  in_full(parted, devices<D>(2) + words{"--split-head", "--steps", "2"});
  check_steps(in_full(parted, devices<D>(1) + words{"--steps", "3"}),
              in_full(whole, devices<D>(1) + words{"--steps", "3"}));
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

TEST_CASE("dpo logs the margin and accuracy that its loss implies, and takes finetune's flags") {
  const dpo_run run;
  std::istringstream lines(contents_of(run.pairs / "data.jsonl"));
  std::string chosen, rejected;
  std::getline(std::getline(lines, chosen), rejected);
  const fs::path pair = run.path() / "pair";
  std::ofstream(pair) << chosen << '\n' << rejected << '\n';
  std::ofstream(run.path() / "run.toml") << "epochs = 3\nquantize = 'nf4'\neval-every = 1\n";
  const auto steps = run.steps({"--data", pair, "--eval", pair, "--config", run.path() / "run.toml",
                                "--devices", "cpu:0,cpu:1,cpu:2", "--recompute", "--keep-best"});
  REQUIRE(steps.size() == 3);
  for (const json& step : steps) {
    for (const std::string prefix : {"", "eval_"}) {
      const double margin = step[prefix + "margin"];
      CHECK(step[prefix + "loss"].get<double>() == doctest::Approx(std::log1p(std::exp(-margin))));
      CHECK(step[prefix + "accuracy"] == (margin > 0 ? 1 : 0));
    }
  }
  CHECK(std::abs(steps[0]["margin"].get<double>()) < 1e-6);  // a few roundings of a float
  CHECK(steps[2]["margin"] > 0.01);
  CHECK(steps[2]["margin"].get<double>() == doctest::Approx(steps[1]["eval_margin"].get<double>()));
  CHECK(run.saved_step("best") == 3);
  check_refusal(run.run({"--data", pair, "--resume", "--quantize", "off"}), {"--quantize nf4"});
  check_refusal(run.run({"--lora-dropout", "0.1"}), {"--lora-dropout", "no effect"});
}

TEST_CASE("dpo --eval-only measures an adapter against the model without it") {
  const dpo_run run;
  const words rows{"--eval",      run.pairs / "data.jsonl", "--devices", "cpu:0", "--log",
                   run.log_file()};
  output_of(dpo + rows +
            words{"--model", fixtures() / "models/qwen3", "--data", run.pairs / "data.jsonl",
                  "--steps", "1", "--lr", "1e-3", "--out", run.out()});
  const double logged = run.log().at(0)["eval_margin"];
  output_of(dpo + rows + words{"--model", run.out(), "--eval-only"});
  CHECK(std::abs(logged) > 1e-3);
  CHECK(run.log().at(0)["eval_margin"].get<double>() == doctest::Approx(logged));
}

TEST_CASE("dpo names the line of a sequence that is not in its pair") {
  const dpo_run run;
  std::ofstream(run.path() / "bad.jsonl") << R"({"input_ids":[1,2],"pair":0,"chosen":true})"
                                             "\n"
                                          << R"({"input_ids":[1,3],"pair":1,"chosen":false})"
                                             "\n";
  check_refusal(run.run({"--devices", "cpu:0"}, run.path() / "bad.jsonl"), {"line 2", "pair"});
  std::ofstream(run.path() / "bad.jsonl") << R"({"input_ids":[1,2],"images":["a.png"]})";
  check_refusal(run.run({"--devices", "cpu:0"}, run.path() / "bad.jsonl"),
                {"line 1", "images", "only text"});
}

TEST_CASE("finetune refuses preference pairs") {
  check_refusal(fixture_run("qwen3").attempt({"--data", fixtures() / "dpo/qwen3/data.jsonl"}),
                {"line 1", "pair", "dpo"});
}

TEST_CASE("dpo and grpo take TRL's steps") {
  const json cases = json::parse(contents_of(fixtures() / "trl/cases.json"));
  REQUIRE(cases.size() >= 6);
  for (const auto& item : cases.items()) {
    INFO(item.key());
    const json& want = item.value();
    const scratch_folder scratch;
    output_of(
        words{"env", "-C", fixtures() / "trl" / want["folder"].get<std::string>()} +
        (want["program"] == "dpo" ? dpo : grpo) + want["args"].get<words>() +
        words{"--devices", "cpu:0", "--log", scratch.path() / "log", "--out", scratch.path()});
    const std::vector<json> got = json_lines(scratch.path() / "log"), steps = want["steps"];
    CHECK(largest_error(column_of(got, "loss"), column_of(steps, "loss")) < 1e-4);
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const double norm = steps[i]["grad_norm"];  // it may be 0
      CHECK(std::abs(got.at(i)["grad_norm"].get<double>() - norm) <= 1e-3 * norm + 1e-6);
    }
  }
}

TEST_CASE("dpo's reference policy has the embedding that its adapter brings, in 16 bits too") {
  const dpo_run run;
  const fs::path start = run.path() / "start";
  fixture_run("qwen3").train({"--steps", "1", "--modules-to-save", "embed_tokens", "--out", start});
  const words flags{"--adapter", start, "--devices", "cpu:0", "--dtype", "bf16", "--resume"};
  run.steps(flags + words{"--steps", "1"});
  const auto losses = column_of(run.steps(flags + words{"--steps", "3"}), "loss");
  CHECK(losses.at(0) == doctest::Approx(std::log(2)));
  CHECK(losses.at(2) != doctest::Approx(std::log(2)));
  CHECK(losses == column_of(dpo_run().steps(flags + words{"--steps", "3"}), "loss"));
}

TEST_CASE("a checkpoint of 20315e8 resumes, with the reference policy that its run had") {
  const dpo_run run;
  fs::copy(fixtures() / "released", run.out());
  const std::vector<json> want = json::parse(contents_of(run.out() / "steps.json"));
  run.steps({"--steps", "5", "--resume", "--devices", "cpu:0"});
  const auto got = run.steps({"--steps", "8", "--resume", "--devices", "cpu:0"});
  CHECK(largest_error(column_of(got, "loss"), column_of({want.begin() + 3, want.end()}, "loss")) <
        1e-4);
}

TEST_CASE("a merge is stored in float32 where rounding would take the update away") {
  const dpo_run run;
  const words model{"--model", fixtures() / "models/llama-bf16", "--devices", "cpu:0"};
  std::ofstream(run.path() / "pair") << R"({"input_ids":[1,5,9,7],"pair":0,"chosen":true}
                                           {"input_ids":[1,5,3,8],"pair":0,"chosen":false})";
  const auto merged_type = [&](const char* rate, const words& more) {
    output_of(
        dpo + model +
        words{"--data", run.path() / "pair", "--steps", "2", "--lr", rate, "--out", run.out()});
    output_of(finetune + more + words{"--model", run.out(), "--merge", run.path() / "merged"});
    return json::parse(contents_of(run.path() / "merged/config.json"))["dtype"];
  };
  CHECK(merged_type("1e-5", {}) == "float32");
  CHECK(merged_type("1e-5", {"--dtype", "bf16"}) == "bfloat16");
  CHECK(merged_type("1e-2", {}) == "bfloat16");
}
