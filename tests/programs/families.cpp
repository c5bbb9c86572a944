// finetune on the families other than Llama's.
#include "finetune.hpp"

using namespace testing;

DEVICE_TEST("each family's run holds on one device and on two") {
  for (const std::string& name : family_runs) {
    for (const words& layout :
         {devices<D>(1), devices<D>(2), devices<D>(3) + words{"--recompute"}}) {
      INFO(name, " on ", layout[1]);
      const fixture_run run(name);
      check_steps(run.train(eight_steps + layout), run.expected["steps"]);
    }
  }
}

DEVICE_TEST("each family trains quantized or in full, alike on any split") {
  for (const std::string& name : family_runs) {
    for (const words& trained : {words{"--full"},
                                 {"--quantize", "nf4-double"},
                                 {"--quantize", "fp4"},
                                 {"--quantize", "int8"},
                                 {"--quantize", "fp8"}}) {
      INFO(name, " with ", trained.back());
      const fixture_run run(name);
      const auto steps_on = [&](const words& layout) {
        const outcome result =
            running_program(finetune + trained + layout +
                            words{"--model", fixtures() / "models" / name, "--data",
                                  run.folder / "data.jsonl", "--dtype", "f32", "--steps", "2",
                                  "--lr", "1e-3", "--log", run.log_file()})
                .wait();
        REQUIRE_MESSAGE(result.code == 0, result.error);
        return run.log();
      };
      const auto alone = steps_on(devices<D>(1));
      CHECK(alone.at(0)["grad_norm"] > 0);
      check_steps(steps_on(devices<D>(2) + words{"--recompute"}), alone);
    }
  }
}

TEST_CASE("a model of an unknown type is told which types there are") {
  const fixture_run run("mistral");
  fs::copy(fixtures() / "models/mistral", run.path() / "model");
  json config = json::parse(contents_of(run.path() / "model/config.json"));
  config["model_type"] = "mamba";
  std::ofstream(run.path() / "model/config.json") << config;
  check_refusal(run.attempt({"--model", run.path() / "model"}),
                {"mamba", "llama", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3"});
}

TEST_CASE("a registered family trains in the stock finetune, with the loss of transformers") {
  const fs::path model = fixtures() / "models/olmo2";
  const json expected = json::parse(contents_of(model / "expected.json"));
  const scratch_folder folder;
  const fs::path data = folder.path() / "data.jsonl", log = folder.path() / "log.jsonl";
  std::ofstream(data) << json{{"input_ids", expected["input_ids"]}} << '\n';
  const words flags{"--model",     model,     "--data", data,     "--devices",
                    "cpu:0,cpu:1", "--dtype", "f32",    "--full", "--steps",
                    "1",           "--log",   log};
  check_refusal(running_program(finetune + flags).wait(), {"olmo2"});
  output_of(words{BERTH_FINETUNE_WITH_OLMO2} + flags);
  const json step = json::parse(contents_of(log));
  CHECK(std::abs(step["loss"].get<double>() - expected["loss"].get<double>()) < 1e-5);
}
