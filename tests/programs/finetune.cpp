// What finetune computes, and what it refuses.
#include <sys/stat.h>

#include "finetune.hpp"

using namespace testing;

DEVICE_TEST("every training fixture holds on every split, final weights included") {
  const std::vector<words> layouts{devices<D>(1), devices<D>(2),
                                   devices<D>(3) + words{"--micro-batches", "3", "--recompute"},
                                   devices<D>(4) + words{"--micro-batches", "5"}, devices<D>(8)};
  for (const std::string& name : all_runs) {
    for (const words& layout : layouts) {
      INFO(name, " on ", layout[1]);
      const fixture_run run(name);
      check_steps(run.train(eight_steps + layout), run.expected["steps"]);
      CHECK(final_weight_error(run) < 1e-3);
    }
  }
}

DEVICE_TEST("in bf16 and f16 the losses stay within 2%") {
  for (const std::string& name : all_runs) {
    for (const auto& [type, as_on_sm_75] :
         {std::pair("bf16", false), {"f16", false}, {"f16", true}}) {
      if (as_on_sm_75 && berth::Cpu<D>) continue;
      const words start = as_on_sm_75 ? words{"env", "BERTH_CUDA_CAPABILITY=75"} : words{};
      const words flags = eight_steps + devices<D>(2) + words{"--dtype", type};
      INFO(name, " in ", flags.back(), std::string(start.empty() ? "" : " as on sm_75"));
      const fixture_run run(name);
      REQUIRE(running_program(start + run.command(flags)).wait().code == 0);
      const auto steps = run.log();
      REQUIRE(steps.size() == 8);
      for (std::size_t i = 0; i < 8; ++i)
        CHECK(std::abs(steps[i]["loss"].get<double>() /
                           run.expected["steps"][i]["loss"].get<double>() -
                       1) < 0.02);
    }
  }
}

TEST_CASE("the built-in run shows what sits where, and a falling loss") {
  const scratch_folder folder;
  const outcome result =
      running_program(finetune + words{"--steps", "25", "--log", folder.path() / "log"}).wait();
  REQUIRE(result.code == 0);
  check_mentions(result.out, {"<0> (", "<1> (", "embedding", "step 25/25", "tokens/s", "left",
                              "peak", "*", "busy"});
  CHECK(result.out.find('\r') == std::string::npos);
  std::istringstream lines(contents_of(folder.path() / "log"));
  std::vector<double> losses;
  for (std::string line; std::getline(lines, line);) losses.push_back(json::parse(line)["loss"]);
  CHECK(losses.back() < 0.6 * losses.front());
}

TEST_CASE("epochs cover every sequence once, in an order that the seed fixes") {
  const fixture_run run("qwen2");
  const auto tokens = [&](const words& more) {
    std::vector<int> counts;
    for (const json& step : run.train(more + words{"--batch", "24", "--epochs", "2"}))
      counts.push_back(step["tokens"]);
    return counts;
  };
  int total = 0;
  for (const json& step : run.expected["steps"]) total += step["tokens"].get<int>();
  const std::vector<int> counts = tokens({});
  REQUIRE(counts.size() == 6);
  CHECK(counts[0] + counts[1] + counts[2] == total);
  CHECK(counts[3] + counts[4] + counts[5] == total);
  CHECK(counts[0] != counts[3]);
  CHECK(tokens({}) == counts);
  CHECK(tokens({"--seed", "1"}) != counts);
}

TEST_CASE("a short last batch and the evaluation are each the mean over their own tokens") {
  const fixture_run run("qwen3");
  const auto steps = run.train(
      {"--lr", "0", "--batch", "60", "--eval", run.folder / "data.jsonl", "--eval-every", "1"});
  REQUIRE(steps.size() == 2);
  const auto sum = [&](std::size_t i) {
    return steps[i]["loss"].get<double>() * steps[i]["tokens"].get<double>();
  };
  CHECK((sum(0) + sum(1)) / (steps[0]["tokens"].get<double>() + steps[1]["tokens"].get<double>()) ==
        doctest::Approx(steps[1]["eval_loss"].get<double>()));
  CHECK(steps[0]["eval_loss"] == steps[1]["eval_loss"]);
  check_mentions(run.attempt({"--max-length", "20", "--steps", "1"}).out, {"--max-length 20 cut"});
}

TEST_CASE("a list of targets may have spaces") {
  const auto output = [](const char* targets) {
    return running_program(finetune + words{"--steps", "0", "--lora-targets", targets}).wait();
  };
  CHECK(output("q_proj, v_proj").code == 0);
  CHECK(output("q_proj, x_proj").code == 1);
}

TEST_CASE("an f16 overflow skips the step and lowers the scale") {
  const fixture_run run("qwen2");
  std::ofstream(run.path() / "one.jsonl")
      << R"({"input_ids":[1,17]})";  // its gradient is almost the whole scale
  const auto steps = run.train({"--data", run.path() / "one.jsonl", "--dtype", "f16", "--steps",
                                "12", "--devices", "cpu:0,cpu:1"});
  CHECK(steps[0]["grad_norm"].is_null());
  CHECK(steps[1]["loss"] == steps[0]["loss"]);
  CHECK(steps[11]["loss"] < steps[0]["loss"]);
}

TEST_CASE("bad input ends with one line, before training starts") {
  const fixture_run run("llama-bf16");
  std::ofstream(run.path() / "bad.jsonl") << "{\"input_ids\":[1,2]}\n{\"input_ids\":[1,260]}\n";
  const std::vector<std::pair<words, words>> faults{
      {{"--devices", "cuda:63"}, {"cuda:63", "not there"}},
      {{"--devices", "tpu:0"}, {"tpu:0"}},
      {{"--devices", "cpu:0,cuda:0"}, {"mixes"}},
      {{"--dtype", "f8"}, {"f8"}},
      {{"--batch", "0"}, {"--batch"}},
      {{"--lr", "nan"}, {"--lr"}},
      {{"--no-such-flag"}, {"--no-such-flag"}},
      {{"--full"}, {"--full", "--adapter"}},
      {{"--lora-rank", "5"}, {"--lora-rank", "4"}},
      {{"--model", run.path() / "nowhere"}, {"nowhere"}},
      {{"--model", fixtures() / "bad/truncated"}, {"model.safetensors"}},
      {{"--model", fixtures() / "models/qwen3"}, {"lora_A"}},
      {{"--data", run.path() / "bad.jsonl"}, {"line 2", "260"}},
      {{"--out", run.path() / "bad.jsonl" / "below"}, {"--out", "below"}},
      {{"--out", fixtures() / "models/llama-bf16"}, {"--out", "--model"}},
      {{"--log", run.path() / "eval.jsonl", "--eval", run.path() / "eval.jsonl"},
       {"--log", "--eval"}},
      {{"--epochs", "2305843009213693952"}, {"--epochs"}},
      {{"--trace", run.path() / "pipe"}, {"--trace", "not a regular file"}},
      {{"--log", run.path()}, {"--log"}},
      {{"--trace", run.path()}, {"--trace"}},
      {{"--trace", run.path() / "." / "log.jsonl"}, {"--log", "--trace"}},
      {{"--log", run.out() / "adapter_config.json"}, {"--log", "--out"}},
      {{"--model", run.path() / "copy", "--log", run.path() / "copy/config.json"},
       {"--log", "--model"}}};
  fs::copy(fixtures() / "models/llama-bf16", run.path() / "copy");
  fs::copy(run.folder / "data.jsonl", run.path() / "eval.jsonl");
  REQUIRE(mkfifo((run.path() / "pipe").c_str(), 0600) == 0);
  for (const auto& [flags, mentioned] : faults) {
    check_refusal(run.attempt(flags), mentioned);
    CHECK(run.log().empty());
  }
}
