// finetune's best checkpoint, merging, evaluating, config file and log.
#include "finetune.hpp"

using namespace testing;

namespace {

outcome run_finetune(const words& flags) {
  return running_program(finetune + words{"--devices", "cpu:0"} + flags).wait();
}

/// The loss of a model, with any further flags, on the sequences of a run.
double loss_of(const fixture_run& run, const fs::path& model, const words& more = {}) {
  const fs::path log = run.path() / "measured";
  const outcome result = run_finetune(more + words{"--eval-only", "--model", model, "--data",
                                                   run.folder / "data.jsonl", "--log", log});
  REQUIRE_MESSAGE(result.code == 0, result.error);
  return json::parse(contents_of(log))["eval_loss"];
}

}  // namespace

TEST_CASE("--eval-only gives the loss that training has logged, and so does the merged model") {
  const std::vector<std::pair<std::string, words>> cases{
      {"phi3", {}},
      {"nf4-double", {}},
      {"gemma2", {"--modules-to-save", "embed_tokens,lm_head"}},
      {"gemma3", {"--modules-to-save", "embed_tokens", "--ensure-weight-tying"}}};
  for (const auto& [name, more] : cases) {
    CAPTURE(name);
    const fixture_run run(name);
    const fs::path model = fixtures() / "models" / name;
    const words flags = more + words{"--resume", "--eval", run.folder / "data.jsonl"};
    run.train(flags + words{"--steps", "2"});
    const auto steps = run.train(flags + words{"--steps", "4"});
    const auto logged = doctest::Approx(steps.back()["eval_loss"].get<double>());
    CHECK(
        fixture_run(name).train(flags + words{"--steps", "4"}).back()["eval_loss"].get<double>() ==
        logged);
    CHECK(loss_of(run, model) != logged);
    CHECK(loss_of(run, model, {"--adapter", run.out()}) == logged);
    const words merging{"--model", model, "--adapter", run.out(), "--dtype", "f32", "--merge"};
    REQUIRE(run_finetune(merging + words{run.path() / "merged"}).code == 0);
    CHECK(loss_of(run, run.path() / "merged") == logged);
    check_refusal(run_finetune(merging + words{run.out()}), {"--merge", "--adapter"});
  }
}

TEST_CASE("--modules-to-save teaches a token that an adapter alone cannot") {
  const fixture_run run("mistral");
  std::ofstream(run.path() / "new.jsonl") << R"({"input_ids":[1,7,200,200,200]})";
  const words flags{"--data", run.path() / "new.jsonl", "--steps", "30", "--lr", "0.01"};
  const double alone = run.train(flags).back()["loss"];
  const double with_head = run.train(flags + words{"--modules-to-save", "lm_head"}).back()["loss"];
  CHECK(with_head < 0.01);
  CHECK(with_head < alone / 10);
  check_refusal(run.attempt({"--modules-to-save", "norm"}), {"norm", "embed_tokens"});
}

TEST_CASE("an adapter in the model's folder is trained on, or merged, but never dropped") {
  const fs::path folder = fixtures() / "inputs/adapter-in-model-folder";
  const words start{"--model", folder / "model", "--data", folder / "data.jsonl"};
  check_refusal(run_finetune(start + words{"--full"}), {"--full", "--merge"});
  check_refusal(run_finetune(start + words{"--lora-rank", "31"}), {"--lora-rank"});
  const fixture_run run("llama-bf16");
  REQUIRE(run_finetune(start + words{"--merge", run.path() / "merged", "--dtype", "f32"}).code ==
          0);
  const words rows{"--eval", folder / "data.jsonl"};
  CHECK(loss_of(run, run.path() / "merged", rows) == doctest::Approx(5.5821614));
}

TEST_CASE("--keep-best keeps the checkpoint with the lowest evaluation loss, also over a resume") {
  const fixture_run run("qwen2");
  const words flags{"--eval",  run.folder / "data.jsonl", "--eval-every", "1", "--keep-best",
                    "--resume"};
  run.train(flags + words{"--steps", "4", "--lr", "1e-2"});
  const auto steps = run.train(flags + words{"--steps", "6", "--lr", "3"});
  const auto best = std::ranges::min_element(
      steps, {}, [](const json& step) { return step["eval_loss"].get<double>(); });
  REQUIRE((*best)["step"] <= 4);
  CHECK(run.saved_step("best") == (*best)["step"].get<int>());
  CHECK(loss_of(run, fixtures() / "models/qwen2", {"--adapter", run.out() / "best"}) ==
        doctest::Approx((*best)["eval_loss"].get<double>()));
}

TEST_CASE("the log has the rate, the epoch and the speed, and a warm-up may be a share") {
  const auto steps = fixture_run("qwen2").train({"--steps", "10", "--warmup", "0.35"});
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto done = static_cast<double>(i);
    CHECK(steps[i]["learning_rate"].get<double>() * 1e3 ==
          doctest::Approx(std::min(done / 4, 1.0)));
    CHECK(steps[i]["epoch"].get<double>() == doctest::Approx((done + 1) / 8));
    CHECK(steps[i]["tokens_per_second"] > 0);
  }
}

TEST_CASE("--decay-only-matrices leaves out exactly the norms and the biases") {
  const auto saved = [](const words& flags) {
    const fixture_run run("qwen2");
    REQUIRE(run_finetune(flags + words{"--model", fixtures() / "models/qwen2", "--data",
                                       run.folder / "data.jsonl", "--full", "--steps", "1", "--lr",
                                       "0.01", "--out", run.out()})
                .code == 0);
    return berth::safetensors_file(run.out() / "model.safetensors");
  };
  const auto none = saved({"--weight-decay", "0"});
  const auto all = saved({"--weight-decay", "1"});
  const auto some = saved({"--weight-decay", "1", "--decay-only-matrices"});
  for (const std::string& name : some.names()) {
    CAPTURE(name);
    const auto values = [&](const auto& file) {
      return to_vector(file.template load<float, berth::cpu<0>>(name));
    };
    const bool exempt = name.ends_with("bias") || name.ends_with("norm.weight");
    CHECK(values(all) != values(none));
    CHECK(values(some) == values(exempt ? none : all));
  }
}

TEST_CASE("--lora-targets all-linear adapts every linear layer of the family's blocks") {
  const fixture_run run("phi3");
  REQUIRE(run_finetune({"--model", fixtures() / "models/phi3", "--data", run.folder / "data.jsonl",
                        "--steps", "1", "--lora-targets", "all-linear", "--out", run.out()})
              .code == 0);
  const json config = json::parse(contents_of(run.out() / "adapter_config.json"));
  CHECK(std::ranges::is_permutation(config["target_modules"].get<words>(),
                                    words{"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}));
}

TEST_CASE("a config file gives what its flags would, and the command line wins") {
  const fixture_run run("qwen2");
  const auto flagged = run.train({"--steps", "3", "--no-shuffle", "--warmup", "2"});
  const fs::path file = run.path() / "run.toml";
  std::ofstream(file) << "\xEF\xBB\xBF# a run\r\nsteps = 3\r\nno_shuffle = true\r\nfull = false\r\n"
                         "warmup = 2  # steps\r\nlr = 5\r\ntrace = \""
                      << (run.path() / "a #1, b").string() << "\"\r\n";
  check_steps(run.train({"--config", file}), flagged, 0, 0);
  CHECK(exists(run.path() / "a #1, b"));
  std::ofstream(file) << "stepz = 3\n";
  check_refusal(run.attempt({"--config", file}), {"--config", "stepz"});
  check_refusal(run.attempt({"--config", run.path() / "absent"}), {"absent"});
  const auto refuses = [&](const char* text, const words& mentioned) {
    std::ofstream(file) << "steps = 1\n" << text;
    check_refusal(run.attempt({"--config", file}), mentioned + words{"--config, line"});
  };
  refuses("trace = my run", {"line 2", "quotes"});
  refuses("trace = 1.10", {"line 2", "trace", "path"});
  refuses("recompute = 'no'", {"recompute", "true or false"});
  refuses("lora_rank = 2\nlora-rank = 4", {"lora-rank", "twice"});
  refuses("[training]\nlr = 1", {"training", "not a setting"});
}

TEST_CASE("a config file's ~ is the home folder, and flags drop the settings that they exclude") {
  const fixture_run run("qwen2");
  std::ofstream(run.path() / "run.toml")
      << "steps = 1e3\nout = '~/my run'\nsave-every = 5\nmodules-to-save = []\n"
         "lora-targets = [\n  'q_proj',  # a comment\n  'v_proj',\n]\n";
  const auto finetune = [&](const words& more) {
    const outcome result =
        running_program(words{"env", "HOME=" + run.path().string(),
                              fs::path(BERTH_EXAMPLES_BUILD_DIR) / "finetune",
                              "--config=~/run.toml", "--model", fixtures() / "models/qwen2",
                              "--data", run.folder / "data.jsonl", "--devices", "cpu:0"} +
                        more)
            .wait();
    REQUIRE_MESSAGE(result.code == 0, result.error);
  };
  finetune({"--eval-only"});
  CHECK(!exists(run.path() / "my run"));
  finetune({"--epochs", "1", "--batch", "1000", "--log=~/steps.jsonl"});
  CHECK(std::ranges::count(contents_of(run.path() / "steps.jsonl"), '\n') == 1);
  const json config = json::parse(contents_of(run.path() / "my run/adapter_config.json"));
  CHECK(std::ranges::is_permutation(config["target_modules"].get<words>(),
                                    words{"q_proj", "v_proj"}));
}

TEST_CASE("--quantize says so when it has no effect") {
  const words flags{"--steps", "1", "--quantize", "nf4"};
  check_mentions(fixture_run("int8").attempt(flags).out, {"--quantize nf4 has no effect"});
  CHECK(fixture_run("qwen2").attempt(flags).out.find("no effect") == std::string::npos);
}
