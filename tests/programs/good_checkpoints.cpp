// What keeps a run's last good checkpoint, and keeps another run from being taken for it.
#include "finetune.hpp"

using namespace testing;

namespace {

bool all_finite(const fs::path& file) {
  return std::ranges::all_of(weights_in(file, file), [](double x) { return std::isfinite(x); });
}

}  // namespace

TEST_CASE("a run that diverges goes back to its last good checkpoint, and resumes from that") {
  for (const char* name : {"llama-tied-full", "qwen2"}) {
    const auto unbroken = fixture_run(name).train({"--steps", "6"});
    for (const char* rate : {"1e12", "1e30", too_fast, "1e38"}) {
      INFO(std::string(name), " at ", std::string(rate));
      const fixture_run run(name);
      run.train({"--steps", "3"});
      check_refusal(run.attempt({"--steps", "40", "--resume", "--save-every", "1", "--lr", rate}),
                    {"not finite"});
      const int kept = run.saved_step();
      const auto steps = run.train({"--steps", std::to_string(kept + 1), "--resume", "--lr", "0"});
      CHECK(steps.back()["loss"].is_number());
      if (kept == 3) CHECK(steps.at(3)["loss"] == unbroken.at(3)["loss"]);
    }
  }
}

TEST_CASE("a first checkpoint from which no step is finite is not resumed") {
  const fixture_run run("llama-tied-full");
  check_refusal(run.attempt({"--lr", too_fast, "--save-every", "1"}), {"step 2", "not finite"});
  CHECK(run.saved_step("failed") == 1);
  check_steps(run.train(eight_steps + words{"--resume"}), run.expected["steps"]);
}

TEST_CASE("weights that are not finite are not saved, even by the last step") {
  const fixture_run run("llama-tied-full");
  run.train({"--steps", "1", "--dtype", "f16"});
  check_refusal(run.attempt({"--steps", "12", "--resume", "--dtype", "f16", "--lr", "1e6"}),
                {"not finite"});
  CHECK(run.saved_step() == 1);
  CHECK(all_finite(run.out() / "model.safetensors"));

  const fixture_run once("llama-tied-full");
  check_refusal(once.attempt({"--steps", "1", "--lr", "1e300"}), {"weights", "not finite"});
  CHECK_FALSE(exists(once.out() / "model.safetensors"));
}

TEST_CASE("a run's last checkpoint replaces the one before it only if a step from it is finite") {
  const fixture_run run("llama-tied-full");
  run.train({"--steps", "2"});
  const std::string good = contents_of(run.out() / "model.safetensors");
  check_refusal(run.attempt({"--steps", "3", "--resume", "--lr", too_fast}), {"not finite"});
  CHECK(contents_of(run.out() / "model.safetensors") == good);
}

TEST_CASE("resuming falls back from a checkpoint that was killed before it was confirmed") {
  const fixture_run good("llama-tied-full");
  good.train({"--steps", "1", "--no-shuffle"});
  const fixture_run run("llama-tied-full");
  run.train({"--steps", "1", "--no-shuffle"});
  run.attempt({"--steps", "2", "--no-shuffle", "--resume", "--lr", too_fast});
  // The folder as it was while the checkpoint of step 2 was unconfirmed.
  fs::rename(run.out() / "failed", run.path() / "trial");
  fs::rename(run.out(), run.path() / "trial/.previous");
  fs::rename(run.path() / "trial", run.out());
  std::ofstream(run.out() / ".previous/.files")
      << "config.json\nmodel.safetensors\ntraining_state.safetensors\n";
  REQUIRE(run.saved_step() == 2);

  const outcome result = run.attempt(eight_steps + words{"--resume"});
  check_mentions(result.out, {"resuming after step 1 instead"});
  check_steps(run.log(), run.expected["steps"]);
  CHECK(final_weight_error(run) < 1e-3);
}

TEST_CASE("the final checkpoint comes before the final evaluation") {
  const fixture_run run("qwen2");
  {
    const std::string rows = contents_of(run.folder / "data.jsonl");
    std::ofstream many(run.path() / "eval.jsonl");
    for (int copy = 0; copy < 300; ++copy) many << rows;
  }
  running_program program(run.command({"--steps", "2", "--eval", run.path() / "eval.jsonl"}));
  for (int tries = 0; tries < 60'000 && !exists(run.out() / "training_state.safetensors"); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  CHECK(program.stop(SIGKILL).out.find("evaluation loss") == std::string::npos);
  CHECK(run.saved_step() == 2);
}

TEST_CASE("a new run that is killed before its first checkpoint does not resume an older one") {
  const fixture_run run("qwen2");
  run.train({"--steps", "3"});
  const std::string older = contents_of(run.out() / "training_state.safetensors");
  running_program program(run.command({"--steps", "1000000"}));
  run.await_step(5);
  program.stop(SIGKILL);
  check_mentions(run.attempt({"--steps", "1", "--resume"}).out, {"starts from the beginning"});
  CHECK(run.saved_step() == 1);
  CHECK(contents_of(run.out() / "earlier-1/training_state.safetensors") == older);
}

TEST_CASE("a new run that is refused leaves the older one to be resumed") {
  const fixture_run run("qwen2");
  run.train({"--steps", "2"});
  check_refusal(run.attempt({"--max-memory", "1kB"}), {"does not fit"});
  check_mentions(run.attempt({"--steps", "3", "--resume"}).out, {"resuming after step 2"});
}

TEST_CASE("resuming refuses a base model with any other tensor or setting") {
  for (const char* name : {"llama-bf16", "llama-tied-full"}) {
    const fixture_run run(name);
    run.train({"--steps", "1"});
    const fs::path base = fixtures() / run.expected["model"].get<std::string>();
    const fs::path copy = run.path() / "model";
    const words again{"--steps", "2", "--resume", "--model", copy};
    fs::copy(base, copy);
    json config = json::parse(contents_of(base / "config.json"));
    config["rms_norm_eps"] = 1e-3;
    std::ofstream(copy / "config.json") << config;
    check_refusal(run.attempt(again), {"--resume", "another --model"});

    std::ofstream(copy / "config.json") << contents_of(base / "config.json");
    std::string bytes = contents_of(base / "model.safetensors");
    for (std::size_t at = bytes.size() / 2; at < bytes.size() / 2 + 16384; ++at) bytes[at] ^= 1;
    std::ofstream(copy / "model.safetensors") << bytes;
    check_refusal(run.attempt(again), {"--resume", "another --model"});
  }
}

TEST_CASE("resuming notices one changed bit of the base model, and any changed key of a sequence") {
  const fixture_run run("llama-bf16");
  const fs::path model = run.path() / "model", rows = run.path() / "rows";
  fs::copy(fixtures() / "models/llama-bf16", model);
  std::ofstream(rows) << R"({"input_ids": [1, 5, 9], "answer_ids": [7]})";
  const words flags{"--model", model, "--data", rows, "--resume", "--steps"};
  run.train(flags + words{"1"});
  const std::string whole = contents_of(model / "model.safetensors");
  for (std::size_t eighth = 1; eighth < 8; ++eighth) {
    std::string bytes = whole;
    bytes[bytes.size() * eighth / 8] ^= 1;
    std::ofstream(model / "model.safetensors") << bytes;
    check_refusal(run.attempt(flags + words{"2"}), {"--resume", "another --model"});
  }
  std::ofstream(model / "model.safetensors") << whole;
  std::ofstream(rows) << R"({"input_ids": [1, 5, 9], "answer_ids": [8]})";
  check_refusal(run.attempt(flags + words{"2"}), {"--resume", "another --data"});
  std::ofstream(rows) << R"({"answer_ids":[7],"input_ids":[1,5,9]})";
  CHECK(run.train(flags + words{"2"}).size() == 2);
}

TEST_CASE("resuming reports another type or dropout") {
  const fixture_run run("qwen2");
  run.train({"--steps", "1"});
  const outcome result =
      run.attempt({"--steps", "2", "--resume", "--dtype", "bf16", "--lora-dropout", "0.25"});
  CHECK(result.code == 0);
  check_mentions(result.out, {"--dtype f32; going on with --dtype bf16", "--lora-dropout 0.25"});
}

TEST_CASE("a run saves although its model and its --out have been deleted") {
  const fixture_run run("llama-tied-full");
  const fs::path model = run.path() / "model";
  fs::copy(fixtures() / "models/llama-tied", model);
  std::ofstream(model / "tokenizer.json") << "its tokenizer";
  running_program program(run.command({"--steps", "1000000", "--model", model}));
  run.await_step(2);
  fs::remove_all(model);
  fs::remove_all(run.out());
  CHECK(program.stop(SIGINT).code == 130);
  CHECK(run.saved_step() == std::ssize(run.log()));
  CHECK(contents_of(run.out() / "tokenizer.json") == "its tokenizer");
}
