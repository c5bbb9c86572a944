// grpo from prompts: its rewards, its checkpoints, and its step against one on given completions.
#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

const words overlap{"--reward", "overlap"};

struct sampling_run : scratch_folder {
  sampling_run() { write_prompts(data(), 0, 6); }

  fs::path data() const { return path() / "prompts.jsonl"; }
  fs::path out() const { return path() / "out"; }
  std::string adapter() const { return contents_of(out() / "adapter_model.safetensors"); }

  words command(const words& more) const {
    return grpo + words{"--model",      fixtures() / "models/nf4-double",
                        "--data",       data(),
                        "--devices",    "cpu:0",
                        "--batch",      "4",
                        "--samples",    "4",
                        "--new-tokens", "6",
                        "--lr",         "1e-2",
                        "--out",        out(),
                        "--log",        path() / "log"} +
           more;
  }

  outcome attempt(const words& more) const { return running_program(command(more)).wait(); }

  std::vector<json> train(const words& more) const {
    const outcome result = attempt(more);
    INFO(result.error);
    REQUIRE(result.code == 0);
    return json_lines(path() / "log");
  }
};

}  // namespace

TEST_CASE("a step on grpo's own completions is the step on the same given ones") {
  const sampling_run run;
  const fs::path start = fixtures() / "train/nf4-double/adapter", seen = run.path() / "seen";
  const std::vector<int> rewards{1, 0, 0, 3, 2, 2, 2, 2, 0, 5, 1, 1, 0, 0, 0, 1};
  std::string command = "cat > " + seen.string() + "; printf '%s\\n'";
  for (const int reward : rewards) command += " " + std::to_string(reward);
  for (const char* beta : {"0", "0.5"}) {
    const json step =
        run.train({"--reward-command", command, "--steps", "1", "--adapter", start, "--beta", beta,
                   "--stop", "7,20,33,41,58,66,72,85,99", "--devices", "cpu:0,cpu:1"})[0];
    CHECK(step["reward"] == 1.25);
    const std::vector<json> samples = json_lines(seen);
    REQUIRE(samples.size() == rewards.size());
    CHECK(samples[0]["row"]["answer_ids"].size() == 40);
    std::ofstream given(run.path() / "given");
    for (std::size_t i = 0; i < samples.size(); ++i) {
      json ids = samples[i]["input_ids"], labels = std::vector(ids.size(), -100);
      for (json* list : {&ids, &labels})
        list->insert(list->end(), samples[i]["tokens"].begin(), samples[i]["tokens"].end());
      given << json{{"input_ids", ids},
                    {"labels", labels},
                    {"group", i / 4},
                    {"reward", rewards[i]}}
            << '\n';
    }
    given.close();
    const std::string said =
        running_program(grpo + words{"--model", fixtures() / "models/nf4-double", "--data",
                                     run.path() / "given", "--devices", "cpu:0", "--adapter", start,
                                     "--beta", beta, "--steps", "1"})
            .wait()
            .out;
    const auto after = [&](const std::string& name) {
      return std::stod(said.substr(said.find(name) + name.size()));
    };
    CHECK(std::abs(step["loss"].get<double>() - after("loss ")) < 1e-5);
    CHECK(step["grad_norm"].get<double>() == doctest::Approx(after("norm ")).epsilon(1e-4));
  }
}

TEST_CASE("grpo resumes to the same weights, and refuses other sampling") {
  const sampling_run whole, parted;
  const auto want = whole.train(overlap + words{"--steps", "4"});
  parted.train(overlap + words{"--steps", "2"});
  const words resuming = overlap + words{"--steps", "4", "--resume"};
  check_refusal(parted.attempt(resuming + words{"--temperature", "2"}),
                {"temperature 1", "temperature 2"});
  CHECK(column_of(parted.train(resuming), "reward") == column_of(want, "reward"));
  CHECK(parted.adapter() == whole.adapter());
}

TEST_CASE(
    "a reward command that fails stops grpo with the cause, and the last checkpoint stays whole") {
  const sampling_run run;
  run.train(overlap + words{"--steps", "1"});
  const std::string saved = run.adapter();
  const std::vector<std::pair<std::string, std::string>> failures{
      {"exit 3", "status 3"},
      {"kill -9 $$", "signal 9"},
      {"echo 1", "1 rewards for 8 completions"},
      {"echo 1; echo NaN", "\"NaN\" for completion 2"},
      {R"(echo '{"score": 1}')", "score"},
      {"sleep 30", "--reward-timeout"}};
  for (const auto& [command, cause] : failures) {
    check_refusal(run.attempt({"--reward-command", command, "--reward-timeout",
                               command == "sleep 30" ? "0.1" : "60", "--steps", "3", "--resume"}),
                  {"reward command", cause});
    CHECK(run.adapter() == saved);
  }
  const auto log = run.train(
      {"--reward-command", R"(sed 's/.*/{"reward": 2}\r\n/')", "--steps", "3", "--resume"});
  CHECK(log.at(2)["reward"] == 2);
}

TEST_CASE("a reward server that fails, or a log command, stops grpo with the cause") {
  const sampling_run run;
  const std::string ready = R"(read -r line; echo '{"rewards": []}'; read -r line; )";
  const std::vector<std::pair<std::string, std::string>> failures{
      {"exit 3", "status 3"},
      {ready, "ended before the run did"},
      {ready + R"(echo '{"rewards": [1]}')", "with 16 numbers"},
      {ready + R"(echo '{"error": "no luck"}')", "failed: no luck"},
      {"sleep 30", "--reward-timeout"}};
  for (const auto& [command, cause] : failures) {
    check_refusal(run.attempt({"--reward-server", command, "--reward-timeout",
                               command == "sleep 30" ? "0.1" : "60"}),
                  {"reward server", cause});
  }
  check_refusal(
      run.attempt(overlap + words{"--steps", "1", "--log-command", "read -r line; exit 4"}),
      {"log command", "status 4"});
  CHECK_FALSE(run.adapter().empty());
}

TEST_CASE("grpo logs the spread of rewards, and warns at once if there is none") {
  const sampling_run run;
  const words one_step{"--steps", "1", "--ignore-eos", "--reward-command"};
  const outcome equal = run.attempt(one_step + words{"awk '{print int((NR - 1) / 4)}'"});
  check_mentions(equal.out, {"in this step", "equal rewards", "std 0.00  cut 1.00"});
  // Only the first group differs: 3, 1, 1, 1 has a standard deviation of 1.
  const outcome some = run.attempt(one_step + words{"awk '{print NR == 1 ? 3 : 1}'"});
  CHECK(some.out.find("equal rewards") == std::string::npos);
  const json step = json_lines(run.path() / "log").at(0);
  CHECK(step["reward_std"] == 0.25);
  CHECK(step["equal_reward_share"] == 0.75);
}

TEST_CASE("grpo samples and learns the same with a split head") {
  for (const char* model : {"nf4-double", "llama-tied"}) {
    const words two =
        overlap + words{"--model", fixtures() / "models" / model, "--steps", "2", "--dtype", "f32"};
    const auto want = sampling_run().train(two);
    const auto got =
        sampling_run().train(two + words{"--devices", "cpu:0,cpu:1,cpu:2", "--split-head"});
    CHECK(column_of(got, "reward") == column_of(want, "reward"));
    CHECK(relative_error(column_of(got, "grad_norm"), column_of(want, "grad_norm")) < 1e-4);
  }
}

TEST_CASE("grpo names a prompt that is too long, or has no answer, before it trains") {
  const sampling_run run;
  const words limited = overlap + words{"--steps", "1", "--max-memory", "30MB"};
  run.train(limited);
  const std::string saved = run.adapter();
  std::ofstream(run.data(), std::ios::app)
      << json{{"input_ids", std::vector(500, 1)}, {"answer_ids", {1}}} << '\n';
  check_refusal(run.attempt(limited), {"does not fit", "500", "line 7"});
  std::ofstream(run.path() / "long")
      << json{{"input_ids", std::vector(512, 1)}, {"answer_ids", {1}}};
  check_refusal(run.attempt(limited + words{"--data", run.path() / "long"}),
                {"line 1", "512", "context"});
  std::ofstream(run.data(), std::ios::app) << R"({"input_ids": [1], "answer": "7"})";
  check_refusal(run.attempt(limited), {"line 8", "answer_ids"});
  check_refusal(run.attempt({}), {"needs --reward"});
  check_refusal(run.attempt(overlap + words{"--epsilon", "0.1"}),
                {"--epsilon", "given completions"});
  CHECK(run.adapter() == saved);
  CHECK(berth::safetensors_file(run.out() / "training_state.safetensors").metadata().at("step") ==
        "1");
}

TEST_CASE("a checkpoint of grpo is not taken for that of another objective") {
  const sampling_run run;
  run.train(overlap + words{"--steps", "1"});
  const std::string saved = run.adapter();
  const words same{"--model", fixtures() / "models/nf4-double", "--out", run.out(), "--steps", "2"};
  check_refusal(running_program(finetune + same + words{"--data", run.data(), "--resume"}).wait(),
                {"made by GRPO"});
  const fs::path given = run.path() / "given";
  std::ofstream(given) << R"({"input_ids": [1, 2], "labels": [-100, 2], "group": 0, "reward": 0}
                             {"input_ids": [1, 3], "labels": [-100, 3], "group": 0, "reward": 1})";
  const outcome result =
      running_program(grpo + same +
                      words{"--data", given, "--adapter", run.out(), "--quantize", "int8"})
          .wait();
  REQUIRE_MESSAGE(result.code == 0, result.error);
  check_mentions(result.out, {"--quantize int8 has no effect"});
  CHECK(contents_of(run.out() / "earlier-1/adapter_model.safetensors") == saved);
}

TEST_CASE("another reward starts the best checkpoint afresh") {
  const sampling_run run;
  const words keeping{"--eval", run.data(), "--keep-best", "--resume", "--steps"};
  run.train(keeping + words{"1", "--reward-command", "sed 's/.*/5/'"});
  run.train(keeping + words{"2"} + overlap);
  const berth::safetensors_file best(run.out() / "best/training_state.safetensors");
  CHECK(best.metadata().at("step") == "2");
}

TEST_CASE("grpo's reference policy is the adapter that it started from, also after resuming") {
  const words flags = overlap + words{"--beta", "1", "--resume", "--steps"};
  const words start{"--adapter", fixtures() / "train/nf4-double/adapter"};
  const sampling_run whole, parted;
  const auto want = whole.train(start + flags + words{"3"});
  parted.train(start + flags + words{"1"});
  CHECK(column_of(parted.train(flags + words{"3"}), "loss") == column_of(want, "loss"));
  CHECK(parted.adapter() == whole.adapter());
}

TEST_CASE("grpo applies an adapter's dropout when it trains, on any split") {
  const sampling_run run;
  const fs::path start = run.path() / "start";
  fs::copy(fixtures() / "train/nf4-double/adapter", start);
  const auto first_step = [&](const char* list) {
    return run.train(overlap + words{"--adapter", start, "--steps", "1", "--devices", list})[0];
  };
  const json plain = first_step("cpu:0");
  json config = json::parse(contents_of(start / "adapter_config.json"));
  config["lora_dropout"] = 0.5;
  std::ofstream(start / "adapter_config.json") << config;
  const json dropped = first_step("cpu:0");
  const auto norm = doctest::Approx(dropped["grad_norm"].get<double>());
  CHECK(dropped["reward"] == plain["reward"]);
  CHECK(plain["grad_norm"].get<double>() != norm);
  CHECK(first_step("cpu:0,cpu:1")["grad_norm"].get<double>() == norm);
}

TEST_CASE("grpo stops at the end of turn of the template that made its prompts") {
  const sampling_run run;
  std::vector<int> every_token(260);
  std::iota(every_token.begin(), every_token.end(), 0);
  const fs::path tokenizer = run.data().native() + ".tokenizer";
  fs::create_directory(tokenizer);
  std::ofstream(tokenizer / "generation_config.json") << json{{"eos_token_id", every_token}};
  CHECK(run.train(overlap + words{"--steps", "1"})[0]["tokens"] == 16);
  CHECK(run.train(overlap + words{"--steps", "2", "--resume"})[1]["tokens"] == 8);
}

TEST_CASE("an evaluation that a signal has skipped is made up on resuming") {
  const sampling_run whole, parted;
  const auto flags = [](const sampling_run& run, const std::string& more) {
    return words{"--eval",           run.data(),
                 "--eval-every",     "1",
                 "--steps",          "2",
                 "--keep-best",      "--resume",
                 "--reward-command", more + "awk '{print length % 7}'"};
  };
  const auto want = whole.train(flags(whole, ""));
  // The log has its first line when the first step's rewards are asked for.
  const std::string stopping = "test -s " + (parted.path() / "log").string() + " && kill $PPID; ";
  REQUIRE(parted.attempt(flags(parted, stopping)).code == 128 + SIGTERM);
  REQUIRE(column_of(json_lines(parted.path() / "log"), "eval_reward").size() == 1);
  const auto got = parted.train(flags(parted, ""));
  CHECK(column_of(got, "step") == column_of(want, "step"));
  CHECK(column_of(got, "eval_reward") == column_of(want, "eval_reward"));
}

TEST_CASE("a signal saves the last finished step while the next one is still under way") {
  const sampling_run run, unbroken;
  // The first step is slow, and the second never ends.
  const std::string mark = run.path() / "mark";
  running_program program(run.command(
      {"--steps", "3", "--reward-command",
       "test -e " + mark + " && kill $PPID && sleep 600; touch " + mark + "; sleep 1; seq 16"}));
  REQUIRE(eventually([&] { return exists(run.out() / "training_state.safetensors"); }));
  program.stop(SIGKILL);
  const words rest{"--steps", "3", "--resume", "--reward-command", "awk '{print NR}'"};
  check_mentions(run.attempt(rest).out, {"resuming after step 1"});
  unbroken.train(rest);
  CHECK(run.adapter() == unbroken.adapter());
}

TEST_CASE("a reward command and its children end with the run, however that ends") {
  for (const bool killed : {false, true}) {
    const sampling_run run;
    const fs::path noted = run.path() / "child";
    running_program(run.command({"--steps", "1", "--reward-command",
                                 "sleep 600 & echo $! > " + noted.string() +
                                     (killed ? "; kill -9 $PPID; wait" : "; seq 16")}))
        .wait();
    const fs::path status =
        fs::path("/proc") / std::to_string(std::stoi(contents_of(noted))) / "stat";
    CHECK(eventually([&] {
      std::string process, name, state;
      return !(std::ifstream(status) >> process >> name >> state) || state == "Z";
    }));
  }
}
