// Runs finetune on the training fixtures.
#pragma once

#include <berth/io/safetensors.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include <thread>

#include "support/program.hpp"

namespace testing {

using nlohmann::json;
namespace fs = std::filesystem;

inline const words all_runs{"llama-bf16", "nf4-double", "llama-tied", "llama-tied-full",
                            "qwen2",      "qwen3",      "int8",       "fp8-channel"};
inline const words finetune{BERTH_EXAMPLES_BUILD_DIR "/finetune"};

inline const words dpo{BERTH_EXAMPLES_BUILD_DIR "/dpo"};
inline const words grpo{BERTH_EXAMPLES_BUILD_DIR "/grpo"};

/// What a command that must succeed prints.
inline std::string output_of(const words& command) {
  const outcome result = running_program(command).wait();
  REQUIRE_MESSAGE(result.code == 0, result.error);
  return result.out;
}

/// Waits for up to a minute.
inline bool eventually(const std::function<bool()>& holds) {
  for (int tries = 0; tries < 60'000 && !holds(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return holds();
}

/// `count` devices of `D`'s kind. GPUs are assigned round-robin.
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
                 "--lr",           expected["optimizer"]["lr"].dump(),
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

  /// The step of the checkpoint in `out()`, or in a folder of it.
  int saved_step(const char* part = "") const {
    const berth::safetensors_file state(out() / part / "training_state.safetensors");
    return std::stoi(state.metadata().at("step"));
  }

  void await_step(std::size_t step) const {
    for (int tries = 0; tries < 120'000 && log().size() < step; ++tries)
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    REQUIRE(log().size() >= step);
  }

  fs::path folder;
  json expected;
};

inline void check_steps(const std::vector<json>& got, const std::vector<json>& want,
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
inline std::vector<double> weights_in(const fs::path& path, const fs::path& like) {
  const berth::safetensors_file file(path);
  std::vector<double> all;
  for (const std::string& name : berth::safetensors_file(like).names()) {
    for (const float value : to_vector(file.load<float, berth::cpu<0>>(name))) all.push_back(value);
  }
  return all;
}

/// The distance from the expected final weights, as a share of the whole update.
inline double final_weight_error(const fixture_run& run) {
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

/// A step at this rate leaves the weights finite, but not the next loss.
inline constexpr const char* too_fast = "1e37";

inline const words eight_steps{"--steps", "8", "--no-shuffle"};

}  // namespace testing
