// finetune's checkpoints, and resuming from them.
#include "finetune.hpp"

using namespace testing;

TEST_CASE("resuming on another split continues as an unbroken run would") {
  const std::vector<std::pair<std::string, words>> cases{
      {"llama-tied-full", {}}, {"nf4-double", {"--lora-dropout", "0.2", "--warmup", "6"}}};
  for (const auto& [name, more] : cases) {
    CAPTURE(name);
    const auto unbroken = fixture_run(name).train(more + words{"--steps", "11"});
    const fixture_run run(name);
    run.train(more + words{"--steps", "4", "--resume"});
    check_steps(
        run.train(more + words{"--steps", "11", "--resume", "--devices", "cpu:0,cpu:1,cpu:2"}),
        unbroken);
    check_refusal(run.attempt(more + words{"--resume", "--batch", "4"}), {"--resume", "--batch 8"});
    check_refusal(
        run.attempt(more + words{"--resume", "--data", fixtures() / "train/int8/data.jsonl"}),
        {"--resume", "--data"});
  }
}

TEST_CASE("resuming refuses another base model, and reports other settings of the optimizer") {
  const fixture_run run("llama-bf16");
  run.train({"--steps", "1", "--quantize", "nf4"});
  check_refusal(run.attempt({"--resume", "--quantize", "off"}),
                {"--resume", "--quantize nf4, not off"});
  const words same{"--steps", "2", "--resume"};
  check_refusal(run.attempt(same + words{"--model", fixtures() / "models/int8"}),
                {"--resume", "another --model"});
  fs::copy(fixtures() / "models/llama-bf16", run.path() / "moved");
  const outcome result =
      run.attempt(same + words{"--model", run.path() / "moved", "--lr", "0.5", "--clip", "2"});
  CHECK(result.code == 0);
  check_mentions(result.out,
                 {"with --lr 0.001", "going on with --lr 0.5", "--clip 1; going on", "--clip 2"});
  check_mentions(run.attempt(same + words{"--steps", "1"}).out, {"raise --steps"});
}

// The file was written once and must never be regenerated: later releases have to keep reading it.
TEST_CASE("a training state of format 1 resumes") {
  const fixture_run run("int8");
  fs::create_directory(run.out());
  fs::copy(fs::path(__FILE__).parent_path() / "format-1.safetensors",
           run.out() / "training_state.safetensors");
  const auto steps = run.train(eight_steps + words{"--resume"});
  REQUIRE(steps.size() == 5);
  CHECK(std::abs(steps[4]["loss"].get<double>() - run.expected["steps"][7]["loss"].get<double>()) <
        1e-4);
  CHECK(final_weight_error(run) < 1e-3);
}

TEST_CASE("after kill -9 at any moment, resuming gives the same steps") {
  const words flags{"--steps",    "60",     "--save-every", "1",  "--resume",
                    "--schedule", "cosine", "--dtype",      "f16"};
  const auto unbroken = fixture_run("int8").train(flags);
  const fixture_run run("int8");
  for (std::size_t round = 0; round < 10; ++round) {
    running_program program(run.command(flags));
    run.await_step(4 * round);
    std::this_thread::sleep_for(
        std::chrono::microseconds(300 * round));  // a checkpoint follows each line of the log
    program.stop(SIGKILL);
  }
  check_steps(run.train(flags), unbroken, 0, 0);
  CHECK(std::distance(fs::directory_iterator(run.out()), {}) == 4);
}

TEST_CASE("Ctrl-C saves and exits") {
  const fixture_run run("qwen2");
  running_program program(run.command({"--steps", "1000000"}));
  run.await_step(2);
  check_refusal(run.attempt({"--log", run.path() / "other"}), {"another run"});
  CHECK(program.stop(SIGINT).code == 130);
  const words longer{"--steps", std::to_string(run.log().size() + 2)};
  const outcome resumed = run.attempt(longer + words{"--resume"});
  check_mentions(resumed.out, {"resuming after step " + std::to_string(run.log().size() - 2)});
  check_steps(run.log(), fixture_run("qwen2").train(longer), 0, 0);
}

TEST_CASE("a run saves when its terminal, the reader of its output or its log goes away") {
  const fixture_run hung_up("qwen2");
  running_program program(words{"env", "--default-signal=HUP"} +
                          hung_up.command({"--steps", "1000000"}));
  hung_up.await_step(2);
  CHECK(program.stop(SIGHUP).code == 129);
  CHECK(hung_up.saved_step() == std::ssize(hung_up.log()));

  const fixture_run piped("qwen2");
  running_program(words{"sh", "-c", R"("$@" | true)", "sh"} + piped.command({"--steps", "3"}))
      .wait();
  CHECK(piped.saved_step() == 3);

  const fixture_run unlogged("qwen2");
  check_refusal(unlogged.attempt({"--log", "/dev/full"}), {"--log", "No space"});
  CHECK(unlogged.saved_step() == 1);
}

TEST_CASE("an adapter is not saved beside an earlier run's checkpoint") {
  const fixture_run run("llama-tied-full");
  run.train({"--steps", "1"});
  fixture_run("int8").train({"--steps", "1", "--out", run.out()});
  for (const char* file : {"model.safetensors", "config.json"}) {
    CHECK(exists(run.out() / "earlier-1" / file));
    CHECK_FALSE(exists(run.out() / file));
  }
}

TEST_CASE("an earlier checkpoint survives a full disk, and a new run in its folder") {
  const fixture_run run("int8");
  run.train({"--steps", "2"});
  const auto saved = [](const fs::path& folder) {
    return contents_of(folder / "adapter_model.safetensors") +
           contents_of(folder / "adapter_config.json") +
           contents_of(folder / "training_state.safetensors");
  };
  const std::string before = saved(run.out());
  // Room for the adapter, but not for the state that is written after it.
  check_refusal(running_program(run.command({"--steps", "4", "--resume"}), 60'000).wait(),
                {"--out", "File too large"});
  CHECK(saved(run.out()) == before);
  CHECK(std::distance(fs::directory_iterator(run.out()), {}) == 4);
  run.train({"--steps", "1"});
  CHECK(saved(run.out() / "earlier-1") == before);
}

TEST_CASE("the steps before one that fails are kept apart from the last checkpoint, and resume") {
  const fixture_run run("llama-tied-full");
  const fs::path failed = run.out() / "failed";
  const outcome result = run.attempt({"--lr", too_fast});
  check_refusal(result, {"step 2 is not finite"});
  check_mentions(result.out, {"saved step 1 in " + failed.string()});
  CHECK_FALSE(exists(run.out() / "training_state.safetensors"));
  const fixture_run one_step("llama-tied-full");
  one_step.train({"--lr", too_fast, "--steps", "1"});
  CHECK(contents_of(failed / "training_state.safetensors") ==
        contents_of(one_step.out() / "training_state.safetensors"));
  check_mentions(run.attempt({"--resume", "--steps", "1"}).out,
                 {failed.string(), "log.jsonl.earlier-1"});
  check_mentions(run.attempt({"--resume", "--steps", "1", "--out", failed}).out,
                 {"resuming after step 1"});
}

TEST_CASE("a checkpoint that a new one displaces is moved whole") {
  const fixture_run run("llama-tied-full");
  fs::copy(fixtures() / "models/nf4-sharded", run.out());
  std::ofstream(run.out() / "chat_template.jinja") << "another model's";
  std::ofstream(run.out() / "notes.txt") << "mine";
  run.train({"--steps", "1"});
  for (const fs::path& file : fs::directory_iterator(fixtures() / "models/nf4-sharded"))
    CHECK(contents_of(run.out() / "earlier-1" / file.filename()) == contents_of(file));
  CHECK(exists(run.out() / "earlier-1/chat_template.jinja"));
  CHECK_FALSE(exists(run.out() / "chat_template.jinja"));
  CHECK(exists(run.out() / "notes.txt"));
}

TEST_CASE("a run that forgets --resume keeps the earlier log") {
  const fixture_run run("int8");
  run.train({"--steps", "2"});
  const std::string earlier = contents_of(run.log_file());
  CHECK(run.train({"--steps", "1"}).size() == 1);
  CHECK(contents_of(run.path() / "log.jsonl.earlier-1") == earlier);
}

TEST_CASE("no run takes a line out of another's log") {
  const fixture_run run("int8"), other("int8");
  run.train({"--steps", "3"});
  const std::string earlier = contents_of(run.log_file());
  const auto kept = [&](int number) {
    return contents_of(run.log_file().native() + ".earlier-" + std::to_string(number)) == earlier;
  };
  const words same_log{"--log", run.log_file()};
  output_of(other.command(same_log + words{"--steps", "1"}));
  CHECK(kept(1));
  std::ofstream(run.log_file()) << earlier;
  output_of(other.command(same_log + words{"--steps", "2", "--resume"}));
  CHECK(kept(2));
  std::ofstream(run.log_file()) << earlier;
  fs::create_symlink(run.log_file(), run.path() / "link");
  output_of(finetune + words{"--model", run.out(), "--data", run.folder / "data.jsonl",
                             "--eval-only", "--log", run.path() / "link"});
  CHECK(kept(3));
}

TEST_CASE("the log may be standard output, be that a pipe or a file") {
  const fixture_run run("int8");
  const words command = run.command({"--steps", "1", "--log", "/dev/stdout"});
  for (const words& shell : {words{}, words{"sh", "-c", R"("$@" | cat)", "sh"}})
    check_mentions(output_of(shell + command), {"the plan", R"({"step":1,)", "saved step 1"});
}

TEST_CASE("a run saves by the clock") {
  const fixture_run run("int8");
  running_program program(run.command({"--steps", "1000000", "--save-minutes", "0.001"}));
  CHECK(eventually([&] { return exists(run.out() / "training_state.safetensors"); }));
}

TEST_CASE("without --out, a run names a new folder at its start, and a short one leaves none") {
  const fixture_run run("int8");
  const scratch_folder here;
  const std::string said =
      output_of(words{"env", "-C", here.path()} + run.command({"--steps", "1", "--out", ""}));
  check_mentions(said.substr(0, said.find("step 1")),
                 {"over 60 seconds", canonical(here.path()) / "finetune-"});
  CHECK(is_empty(here.path()));
}
