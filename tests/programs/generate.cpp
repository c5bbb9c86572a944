// generate's flags and its output.
#include <nlohmann/json.hpp>

#include "support/program.hpp"

using namespace testing;
using nlohmann::json;

namespace {

struct generate_run : scratch_folder {
  explicit generate_run(const std::string& name)
      : model(fixtures() / "models" / name),
        expected(
            json::parse(contents_of(fixtures() / "generation" / (name + ".json")))["prompts"]) {
    std::ofstream file(data());
    for (const json& each : expected) file << json{{"input_ids", each["input_ids"]}} << "\r\n";
  }

  std::filesystem::path data() const { return path() / "prompts.jsonl"; }

  outcome attempt(const words& more) const {
    const char* program = BERTH_EXAMPLES_BUILD_DIR "/generate";
    return running_program(words{program, "--model", model, "--data", data(), "--devices", "cpu:0",
                                 "--new-tokens", "24", "--ignore-eos"} +
                           more)
        .wait();
  }

  std::vector<json> lines(const words& more) const {
    const outcome result = attempt(more);
    REQUIRE(result.error == "");
    std::vector<json> all;
    std::istringstream out(result.out);
    for (std::string line; std::getline(out, line);) all.push_back(json::parse(line));
    return all;
  }

  std::filesystem::path model;
  json expected;
};

}  // namespace

TEST_CASE("generate writes transformers' answers, a line a prompt") {
  const generate_run run("gemma3");
  for (const words& layout : {words{}, {"--devices", "cpu:0,cpu:1", "--batch", "1"}}) {
    const std::vector<json> got = run.lines(layout);
    REQUIRE(got.size() == run.expected.size());
    for (std::size_t i = 0; i < got.size(); ++i) {
      CHECK(got[i]["tokens"] == run.expected[i]["tokens"]);
      CHECK(largest_error(got[i]["logprobs"], run.expected[i]["logprobs"]) < 1e-4);
    }
  }
}

TEST_CASE("generate samples alike in any batch, stops, and takes an adapter") {
  const generate_run run("llama-bf16");
  const words drawing{"--temperature", "1", "--samples", "2"};
  const std::vector<json> all = run.lines(drawing);
  REQUIRE(all.size() == 2 * run.expected.size());
  CHECK(all[0]["tokens"] != all[1]["tokens"]);
  CHECK(run.lines(drawing + words{"--batch", "1"}).back()["tokens"] == all.back()["tokens"]);

  const json first = run.expected[0]["tokens"][0];
  const json stopped = run.lines({"--stop", first.dump()})[0];
  CHECK(stopped["tokens"] == json::array({first}));
  CHECK(stopped["stopped"] == true);
  const json adapted = run.lines({"--adapter", fixtures() / "train/llama-bf16/adapter"})[0];
  CHECK(largest_error(adapted["logprobs"], run.expected[0]["logprobs"]) > 1e-3);
}

TEST_CASE("generate takes its defaults from generation_config.json, and flags override them") {
  generate_run run("llama-bf16");
  std::filesystem::copy(run.model, run.path() / "model");
  run.model = run.path() / "model";
  const auto under = [&](const char* file, const words& flags) {
    std::ofstream(run.model / "generation_config.json") << file;
    return run.lines(flags);
  };
  const std::string first = run.expected[0]["tokens"][0].dump();
  const words flags{
      "--temperature",        "0.7", "--top-k",           "9", "--top-p", "0.8", "--samples", "2",
      "--repetition-penalty", "1.5", "--no-repeat-ngram", "2", "--ban",   "3,4"};
  const auto want = under("{}", flags);
  CHECK(under(R"({"do_sample": true, "temperature": 0.7, "top_k": 9, "top_p": 0.8,
      "num_return_sequences": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2,
      "suppress_tokens": [3, 4], "max_length": 2})",
              {}) == want);
  const std::string other = R"({"do_sample": true, "temperature": 9, "top_k": 1, "top_p": 0.1,
      "num_return_sequences": 5, "repetition_penalty": 0.1, "no_repeat_ngram_size": 1,
      "max_new_tokens": 2, "suppress_tokens": [)" +
                            want[0]["tokens"][0].dump() + "]}";
  CHECK(under(other.c_str(), flags) == want);
  CHECK(under("{}", {"--ban", first})[0]["tokens"][0].dump() != first);
  CHECK(under("{}", {"--stop", first, "--min-new-tokens", "3"})[0]["tokens"].size() > 3);
  const char* beams = R"({"num_beams": 2, "repetition_penalty": 9})";
  CHECK(under(beams, {"--ignore-generation-config"})[0]["tokens"] == run.expected[0]["tokens"]);
  check_refusal(run.attempt({}), {"num_beams", "--ignore-generation-config"});
}

TEST_CASE("generate says where the context ends a completion, and refuses a prompt that fills it") {
  const generate_run run("llama-bf16");
  const auto prompt_of = [&](std::size_t length) {
    std::ofstream(run.data()) << json{{"input_ids", std::vector(length, 5)}};
    return run.attempt({});
  };
  const outcome cut = prompt_of(510);
  CHECK(cut.code == 0);
  check_mentions(cut.error, {"line 1", "after 2 tokens", "context of 512"});
  CHECK(json::parse(cut.out)["tokens"].size() == 2);
  CHECK(json::parse(cut.out)["context_full"] == true);
  check_refusal(prompt_of(1000), {"line 1", "1000 tokens", "context of 512"});
}

TEST_CASE("generate shortens a default length whose KV cache does not fit, and says so") {
  const generate_run run("llama-bf16");
  const auto model = run.path() / "model";
  std::filesystem::copy(run.model, model);
  json config = json::parse(contents_of(model / "config.json"));
  config["max_position_embeddings"] = 1 << 20;
  std::ofstream(model / "config.json") << config;
  std::ofstream(model / "generation_config.json") << json{{"max_new_tokens", 1 << 19}};
  std::ofstream(run.data()) << json{{"input_ids", run.expected[0]["input_ids"]}};
  const outcome result =
      running_program({std::filesystem::path(BERTH_EXAMPLES_BUILD_DIR) / "generate", "--model",
                       model, "--data", run.data(), "--devices", "cpu:0", "--max-memory", "2300KB"})
          .wait();
  REQUIRE_MESSAGE(result.code == 0, result.error);
  check_mentions(result.error, {"line 1", "after 1024 tokens", "memory"});
  std::vector<int> tokens = json::parse(result.out)["tokens"];
  tokens.resize(24);
  CHECK(json(tokens) == run.expected[0]["tokens"]);
}

TEST_CASE("generate refuses in one line, before it writes anything") {
  const generate_run run("llama-bf16");
  check_refusal(run.attempt({"--top-p", "0.9"}), {"--temperature"});
  check_refusal(run.attempt({"--temperature", "1", "--top-p", "2"}), {"top-p"});
  check_refusal(run.attempt({"--new-tokens", "500", "--samples", "1000", "--max-memory", "10MB"}),
                {"does not fit", "--new-tokens"});
  std::ofstream(run.data()) << R"({"input_ids": [1]})" << '\n' << R"({"input_ids": [99999]})";
  const outcome result = run.attempt({});
  check_refusal(result, {"line 2", "99999"});
  CHECK(result.out.empty());
}
