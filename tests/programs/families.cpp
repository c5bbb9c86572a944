// finetune on the families other than Llama's.
#include "support/families.hpp"

#include <berth/tensor/create.hpp>

#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

DEVICE_TEST("each family's run holds on one device, on two and on three") {
  for (const std::string& name : family_runs()) {
    for (const words& layout :
         {devices<D>(1), devices<D>(2), devices<D>(3) + words{"--recompute"}}) {
      INFO(name, " on ", layout[1]);
      const fixture_run run(name);
      check_steps(run.train(eight_steps + layout), run.expected["steps"]);
    }
  }
}

DEVICE_TEST("each family trains quantized or in full, alike on any split") {
  for (const std::string& name : family_runs()) {
    for (const words& trained : {words{"--full"},
                                 {"--quantize", "nf4-double"},
                                 {"--quantize", "fp4"},
                                 {"--quantize", "int8"},
                                 {"--quantize", "fp8"}}) {
      INFO(name, " with ", trained.back());
      if (trained[0] == "--full" && is_stored_quantized(name)) continue;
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

TEST_CASE("each family's saved and merged models keep their loss, and any towers") {
  for (const std::string& name : family_runs()) {
    const fs::path model = fixtures() / "models" / name;
    for (const bool full : {false, true}) {
      if (full && is_stored_quantized(name)) continue;
      INFO(name, full ? " in full" : " merged");
      const fixture_run run(name);
      const fs::path data = run.folder / "data.jsonl";
      const fs::path result = full ? run.out() : run.path() / "merged";
      const words common{"--devices", "cpu:0", "--dtype", "f32"};
      const auto loss_after = [&](const words& more) {
        output_of(finetune + common + more + words{"--eval", data, "--log", run.log_file()});
        return run.log().back()["eval_loss"].get<double>();
      };
      const double trained = loss_after((full ? words{"--full"} : words{"--lora-rank", "2"}) +
                                        words{"--model", model, "--data", data, "--steps", "1",
                                              "--lr", "1e-2", "--out", run.out()});
      if (!full)
        output_of(finetune + common +
                  words{"--model", model, "--adapter", run.out(), "--merge", result});
      fs::remove(run.log_file());
      CHECK(std::abs(loss_after({"--model", result, "--eval-only"}) - trained) < 1e-4);

      const berth::safetensors_file before(model / "model.safetensors");
      const berth::safetensors_file after(result / "model.safetensors");
      if (!is_stored_quantized(name)) CHECK(after.names() == before.names());
      for (const std::string& tensor : before.names()) {
        if (tensor.find("vis") == std::string::npos && !tensor.ends_with("layer_scalar")) continue;
        CHECK(to_vector(after.load<float, berth::cpu<0>>(tensor)) ==
              to_vector(before.load<float, berth::cpu<0>>(tensor)));
      }
    }
  }
}

TEST_CASE("each family takes the same GRPO step on one device and on two") {
  for (const std::string& name : family_runs()) {
    CAPTURE(name);
    const scratch_folder folder;
    const fs::path data = folder.path() / "prompts.jsonl";
    write_prompts(data, 0, 3);
    const auto step_on = [&](const char* run, const words& layout) {
      const fs::path log = folder.path() / (std::string(run) + ".jsonl");
      output_of(grpo + layout + words{"--model",      fixtures() / "models" / name,
                                      "--data",       data,
                                      "--dtype",      "f32",
                                      "--batch",      "3",
                                      "--samples",    "4",
                                      "--new-tokens", "6",
                                      "--reward",     "overlap",
                                      "--steps",      "1",
                                      "--log",        log,
                                      "--out",        folder.path() / run});
      return json_lines(log).at(0);
    };
    const json alone = step_on("alone", {"--devices", "cpu:0"});
    const json split = step_on("split", {"--devices", "cpu:0,cpu:1", "--recompute"});
    CHECK(alone["grad_norm"] > 0);
    CHECK(split["reward"] == alone["reward"]);
    CHECK(split["grad_norm"].get<double>() ==
          doctest::Approx(alone["grad_norm"].get<double>()).epsilon(1e-4));
  }
}

TEST_CASE("a multimodal checkpoint's images and placeholder tokens are refused by name") {
  const fixture_run run("gemma4-e");
  const auto attempt = [&](const char* line) {
    std::ofstream(run.path() / "data.jsonl") << line << '\n';
    return run.attempt({"--data", run.path() / "data.jsonl"});
  };
  check_refusal(attempt(R"({"input_ids": [1, 5, 6], "images": ["a.png"]})"),
                {"data.jsonl", "images", "only the text model of gemma4"});
  check_refusal(attempt(R"({"input_ids": [1, 250, 6]})"), {"image token 250", "gemma4"});
  check_refusal(attempt(R"({"input_ids": [1, 254, 6]})"), {"audio token 254"});
}

TEST_CASE("a run on a multimodal checkpoint resumes, and its targets leave the towers alone") {
  const fixture_run run("gemma3-wrapped");
  const words command = finetune + words{"--model",        fixtures() / "models/gemma3-wrapped",
                                         "--data",         run.folder / "data.jsonl",
                                         "--devices",      "cpu:0",
                                         "--lora-targets", "q_proj",
                                         "--out",          run.out(),
                                         "--resume",       "--steps"};
  for (const char* steps : {"1", "2"}) output_of(command + words{steps});
  CHECK(run.saved_step() == 2);
  const json targets =
      json::parse(contents_of(run.out() / "adapter_config.json"))["target_modules"];
  CHECK(targets.size() == 7);
  CHECK(targets[0] == "model.language_model.layers.0.self_attn.q_proj");
}

TEST_CASE("an adapter on a tower is left out while it is zero, and otherwise refused by name") {
  const fixture_run run("gemma3-wrapped");
  const fs::path adapter = run.path() / "adapter";
  fs::create_directory(adapter);
  fs::copy(run.folder / "adapter/adapter_config.json", adapter);
  const std::string tower = "model.vision_tower.encoder.layers.0.self_attn.q_proj";
  const auto attempt_with = [&](float b) {
    using host = berth::cpu<0>;
    const berth::safetensors_file text(run.folder / "adapter/adapter_model.safetensors");
    berth::safetensors_writer writer;
    for (const std::string& key : text.names()) writer.add(key, text.load<float, host>(key));
    writer.add("base_model.model." + tower + ".lora_A.weight", berth::ones<float, host>({4, 8}));
    writer.add("base_model.model." + tower + ".lora_B.weight", berth::full<float, host>({8, 4}, b));
    writer.save(adapter / "adapter_model.safetensors");
    return run.attempt({"--adapter", adapter, "--steps", "1", "--no-shuffle"});
  };
  check_refusal(attempt_with(0.5F), {tower, "text model"});
  REQUIRE(attempt_with(0).code == 0);
  check_steps(run.log(), {run.expected["steps"][0]});
}

TEST_CASE("a model of an unknown type is told which types there are") {
  const fixture_run run("mistral");
  fs::copy(fixtures() / "models/mistral", run.path() / "model");
  json config = json::parse(contents_of(run.path() / "model/config.json"));
  config.update({{"model_type", "mamba"}, {"vision_config", json::object()}});
  std::ofstream(run.path() / "model/config.json") << config;
  check_refusal(
      run.attempt({"--model", run.path() / "model"}),
      {"model_type is \"mamba\"", "llama", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3"});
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
