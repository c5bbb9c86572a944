#include <berth/io/safetensors.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include <thread>

#include "support/program.hpp"

using namespace testing;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

const words all_runs{"llama-bf16", "nf4-double", "llama-tied", "llama-tied-full",
                     "qwen2",      "qwen3",      "int8",       "fp8-channel"};
const words finetune{BERTH_EXAMPLES_BUILD_DIR "/finetune"};

/// `count` devices of `D`'s kind. GPUs take turns on the cards that there are.
template <class D>
words devices(int count) {
  std::string list;
  for (int i = 0; i < count; ++i) {
    list += (i > 0 ? "," : "") +
            to_string(berth::device_id{D::kind, berth::Cpu<D> ? i : i % berth::gpu_count()});
  }
  return {"--devices", list};
}

/// One of the fixtures' runs, with a folder for its results.
struct fixture_run : scratch_folder {
  explicit fixture_run(const std::string& name)
      : folder(fixtures() / "train" / name),
        expected(json::parse(contents_of(folder / "expected.json"))) {}

  fs::path out() const { return path() / "out"; }
  fs::path log_file() const { return path() / "log.jsonl"; }

  words command(const words& more) const {
    const words trained =
        expected["adapter"].is_null() ? words{"--full"} : words{"--adapter", folder / "adapter"};
    return finetune + trained +
           words{"--model",        fixtures() / expected["model"].get<std::string>(),
                 "--data",         folder / "data.jsonl",
                 "--devices",      "cpu:0",
                 "--dtype",        "f32",
                 "--lr",           "1e-3",
                 "--weight-decay", "0.01",
                 "--clip",         "1",
                 "--batch",        "8",
                 "--log",          log_file(),
                 "--out",          out()} +
           more;
  }

  outcome attempt(const words& more) const { return running_program(command(more)).wait(); }

  /// The log of a run that must succeed.
  std::vector<json> train(const words& more) const {
    const outcome result = attempt(more);
    INFO(result.error);
    REQUIRE(result.code == 0);
    return log();
  }

  std::vector<json> log() const {
    std::vector<json> steps;
    std::istringstream lines(contents_of(log_file()));
    for (std::string line; std::getline(lines, line) && !lines.eof();)
      steps.push_back(json::parse(line));
    return steps;
  }

  void await_step(std::size_t step) const {
    for (int tries = 0; tries < 120'000 && log().size() < step; ++tries)
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    REQUIRE(log().size() >= step);
  }

  fs::path folder;
  json expected;
};

void check_steps(const std::vector<json>& got, const std::vector<json>& want,
                 double loss_error = 1e-4, double norm_error = 1e-3) {
  REQUIRE(got.size() == want.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK(got[i]["step"] == i + 1);
    CHECK(got[i]["tokens"] == want[i]["tokens"]);
    CHECK(std::abs(got[i]["loss"].get<double>() - want[i]["loss"].get<double>()) <= loss_error);
    CHECK(std::abs(got[i]["grad_norm"].get<double>() / want[i]["grad_norm"].get<double>() - 1) <=
          norm_error);
  }
}

/// The values of the tensors in `path` that `like` has.
std::vector<double> weights_in(const fs::path& path, const fs::path& like) {
  const berth::safetensors_file file(path);
  std::vector<double> all;
  for (const std::string& name : berth::safetensors_file(like).names()) {
    for (const float value : to_vector(file.load<float, berth::cpu<0>>(name))) all.push_back(value);
  }
  return all;
}

/// The distance from the expected final weights, as a share of the whole update.
double final_weight_error(const fixture_run& run) {
  const bool full = run.expected["adapter"].is_null();
  const fs::path name = full ? "model.safetensors" : "adapter_model.safetensors";
  const fs::path final = run.folder / run.expected["final"].get<std::string>();
  const auto start = weights_in(
      (full ? fixtures() / run.expected["model"].get<std::string>() : run.folder / "adapter") /
          name,
      final);
  auto got = weights_in(run.out() / name, final);
  auto want = weights_in(final, final);
  CHECK(berth::safetensors_file(run.out() / name).names() ==
        berth::safetensors_file(final).names());
  for (std::size_t i = 0; i < start.size(); ++i) {
    got[i] -= start[i];
    want[i] -= start[i];
  }
  return relative_error(got, want);
}

const words eight_steps{"--steps", "8", "--no-shuffle"};

}  // namespace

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
    for (const std::string& mode : words{"bf16", "f16", "f16 as on sm_75"}) {
      if (mode.size() > 4 && berth::Cpu<D>) continue;
      INFO(name, " in ", mode);
      const fixture_run run(name);
      const words command = run.command(eight_steps + devices<D>(2) +
                                        words{"--dtype", mode.substr(0, mode.find(' '))});
      REQUIRE(running_program(mode.size() > 4 ? words{"env", "BERTH_CUDA_CAPABILITY=75"} + command
                                              : command)
                  .wait()
                  .code == 0);
      const auto steps = run.log();
      REQUIRE(steps.size() == 8);
      for (std::size_t i = 0; i < 8; ++i)
        CHECK(std::abs(steps[i]["loss"].get<double>() /
                           run.expected["steps"][i]["loss"].get<double>() -
                       1) < 0.02);
    }
  }
}

TEST_CASE("with no flags it shows what sits where, and a falling loss") {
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

TEST_CASE("epochs cover every row once, in an order that the seed fixes") {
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

TEST_CASE("resuming refuses another base model, and reports another learning rate") {
  const fixture_run run("llama-bf16");
  run.train({"--steps", "1", "--quantize", "nf4"});
  check_refusal(run.attempt({"--resume"}), {"--resume", "--quantize nf4, not off"});
  const words same{"--steps", "2", "--resume", "--quantize", "nf4"};
  check_refusal(run.attempt(same + words{"--model", fixtures() / "models/int8"}),
                {"--resume", "another --model"});
  fs::copy(fixtures() / "models/llama-bf16", run.path() / "moved");
  const outcome result = run.attempt(same + words{"--model", run.path() / "moved", "--lr", "0.5"});
  CHECK(result.code == 0);
  check_mentions(result.out, {"with --lr 0.001", "going on with --lr 0.5"});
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
        std::chrono::microseconds(300 * round));  // a save follows each line of the log
    program.stop(SIGKILL);
  }
  check_steps(run.train(flags), unbroken, 0, 0);
  CHECK(std::distance(fs::directory_iterator(run.out()), {}) == 3);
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
  const auto saved_step = [](const fixture_run& run) {
    const berth::safetensors_file state(run.out() / "training_state.safetensors");
    return std::stoul(state.metadata().at("step"));
  };
  const fixture_run hung_up("qwen2");
  running_program program(words{"env", "--default-signal=HUP"} +
                          hung_up.command({"--steps", "1000000"}));
  hung_up.await_step(2);
  CHECK(program.stop(SIGHUP).code == 129);
  CHECK(saved_step(hung_up) == hung_up.log().size());

  const fixture_run piped("qwen2");
  running_program(words{"sh", "-c", R"("$@" | true)", "sh"} + piped.command({"--steps", "3"}))
      .wait();
  CHECK(saved_step(piped) == 3);

  const fixture_run unlogged("qwen2");
  check_refusal(unlogged.attempt({"--log", "/dev/full"}), {"--log", "No space"});
  CHECK(saved_step(unlogged) == 1);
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

TEST_CASE("an earlier save survives a full disk, and a new run in its folder") {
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
  CHECK(std::distance(fs::directory_iterator(run.out()), {}) == 3);
  run.train({"--steps", "1"});
  CHECK(saved(run.out() / "earlier-1") == before);
}

TEST_CASE("a loss that is not finite stops the run, and is not saved") {
  const fixture_run run("llama-tied-full");
  check_refusal(run.attempt({"--lr", "1e38", "--save-every", "1"}), {"step 2", "not finite"});
  CHECK(berth::safetensors_file(run.out() / "training_state.safetensors").metadata().at("step") ==
        "1");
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
      {{"--log", run.path() / "bad.jsonl", "--data", run.folder / "data.jsonl", "--eval",
        run.path() / "bad.jsonl"},
       {"bad.jsonl"}},
      {{"--log", run.path()}, {"--log"}},
      {{"--trace", run.path()}, {"--trace"}},
      {{"--trace", run.path() / "." / "log.jsonl"}, {"--log", "--trace"}},
      {{"--log", run.out() / "adapter_config.json"}, {"--log", "--out"}},
      {{"--model", run.path() / "copy", "--log", run.path() / "copy/config.json"},
       {"--log", "--model"}}};
  fs::copy(fixtures() / "models/llama-bf16", run.path() / "copy");
  for (const auto& [flags, mentioned] : faults) {
    check_refusal(run.attempt(flags), mentioned);
    CHECK(run.log().empty());
  }
}
