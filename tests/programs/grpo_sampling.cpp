// grpo from prompts: its rewards, its saves, and its step against one on given completions.
#include "finetune.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

const words grpo{BERTH_EXAMPLES_BUILD_DIR "/grpo"};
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
                                     run.path() / "given", "--device", "cpu:0", "--adapter", start,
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

TEST_CASE("a reward command that fails stops grpo with the cause, and the last save stays whole") {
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

TEST_CASE("grpo names a prompt that is too long, or has no answer, before it trains") {
  const sampling_run run;
  const words limited = overlap + words{"--steps", "1", "--max-memory", "30MB"};
  run.train(limited);
  const std::string saved = run.adapter();
  std::ofstream(run.data(), std::ios::app)
      << json{{"input_ids", std::vector(9000, 1)}, {"answer_ids", {1}}} << '\n';
  check_refusal(run.attempt(limited), {"does not fit", "9000", "line 7"});
  std::ofstream(run.data(), std::ios::app) << R"({"input_ids": [1], "answer": "7"})";
  check_refusal(run.attempt(limited), {"line 8", "answer_ids"});
  check_refusal(run.attempt({}), {"needs --reward"});
  check_refusal(run.attempt(overlap + words{"--epsilon", "0.1"}),
                {"--epsilon", "given completions"});
  CHECK(run.adapter() == saved);
  CHECK(berth::safetensors_file(run.out() / "training_state.safetensors").metadata().at("step") ==
        "1");
}

TEST_CASE("a save of grpo is not taken for that of another objective") {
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
  CHECK_FALSE(exists(run.out() / "training_state.safetensors"));
  CHECK(contents_of(run.out() / "earlier-1/adapter_model.safetensors") == saved);
}

TEST_CASE("another reward starts the best save afresh") {
  const sampling_run run;
  const words keeping{"--eval", run.data(), "--keep-best", "--resume", "--steps"};
  run.train(keeping + words{"1", "--reward-command", "sed 's/.*/5/'"});
  run.train(keeping + words{"2"} + overlap);
  const berth::safetensors_file best(run.out() / "best/training_state.safetensors");
  CHECK(best.metadata().at("step") == "2");
}
