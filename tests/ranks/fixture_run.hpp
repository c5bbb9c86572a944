// Runs finetune on the training fixtures, under a launcher.
#pragma once

#include <nlohmann/json.hpp>

#include <fstream>
#include <ranks/job.hpp>
#include <support/prompts.hpp>

namespace testing {

/// A run in tests/fixtures/train.
struct fixture_run {
  explicit fixture_run(const std::string& name)
      : folder(fixtures() / "train" / name),
        expected(nlohmann::json::parse(std::ifstream(folder / "expected.json"))) {}

  /// `command` is a launcher, a program and a layout.
  job attempt(const std::string& command, int steps, int batch, const std::filesystem::path& data,
              const std::string& more) const {
    const nlohmann::json& optimizer = expected["optimizer"];
    return job(text(
        command, " --dtype f32 --no-shuffle --model ",
        shell_word(fixtures() / expected["model"].get<std::string>()), " --data ", shell_word(data),
        expected["adapter"].is_null() ? " --full" : " --adapter " + shell_word(folder / "adapter"),
        " --steps ", steps, " --batch ", batch, " --lr ", optimizer["lr"].dump(),
        " --weight-decay ", optimizer["weight_decay"].dump(), " --clip ",
        expected["max_grad_norm"].dump(), more));
  }

  /// The log of a run that must succeed.
  std::vector<nlohmann::json> train(const std::string& command, int steps, int batch,
                                    const std::filesystem::path& data,
                                    const std::string& more = "") {
    const scratch_folder out;
    const job run = attempt(command, steps, batch, data,
                            text(" --log ", shell_word(out.path() / "log"), " --out ",
                                 shell_word(out.path() / "out"), more));
    output = run.output;
    INFO(command, "\n", output);
    REQUIRE(run.status == 0);
    return json_lines(out.path() / "log");
  }

  /// Only one rank writes the log, or it would have more lines.
  static void compare(const std::vector<nlohmann::json>& log, const nlohmann::json& steps,
                      std::size_t count) {
    REQUIRE(log.size() == count);
    for (std::size_t i = 0; i < count; ++i) {
      INFO("step ", i + 1);
      CHECK(log[i]["tokens"].get<int>() == steps[i]["tokens"].get<int>());
      for (const char* key : {"loss", "grad_norm"})
        CHECK(log[i][key].get<double>() ==
              doctest::Approx(steps[i][key].get<double>()).epsilon(1e-5));
    }
  }

  void check(const std::string& command, int steps = 8) {
    INFO(folder.filename().string(), ": ", command);
    compare(train(command, steps, 8, folder / "data.jsonl"), expected["steps"],
            static_cast<std::size_t>(steps));
  }

  std::filesystem::path folder;
  nlohmann::json expected;
  std::string output;
};

inline std::string finetune(int ranks, const std::string& layout) {
  return text(mpirun(ranks), shell_word(BERTH_FINETUNE), " --devices ", layout);
}

}  // namespace testing
