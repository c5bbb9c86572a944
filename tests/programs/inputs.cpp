// Files in the less common forms that transformers, peft and TRL read.
#include "programs/finetune.hpp"

using namespace testing;

TEST_CASE("finetune's first step on each form of file is that of transformers") {
  const json cases = json::parse(contents_of(fixtures() / "inputs/cases.json"));
  REQUIRE(cases.size() >= 13);
  for (const auto& item : cases.items()) {
    const json& expected = item.value();
    INFO(item.key(), ": ", expected["what"].get<std::string>());
    const fs::path folder = fixtures() / "inputs" / item.key();
    const scratch_folder scratch;
    words command = finetune + words{"--model",
                                     folder / "model",
                                     "--data",
                                     folder / "data.jsonl",
                                     "--devices",
                                     "cpu:0",
                                     "--no-shuffle",
                                     "--steps",
                                     "1",
                                     "--log",
                                     scratch.path() / "log",
                                     "--out",
                                     scratch.path() / "out"};
    std::istringstream flags(expected["flags"].get<std::string>());
    for (std::string flag; flags >> flag;)
      command.push_back(flag.starts_with("--") ? flag : (folder / flag).string());

    const outcome result = running_program(command).wait();
    CHECK_MESSAGE(result.code == 0, result.error);
    if (result.code != 0) continue;
    const json step = json::parse(contents_of(scratch.path() / "log"));
    CHECK(step["tokens"] == expected["tokens"]);
    CHECK(std::abs(step["loss"].get<double>() - expected["loss"].get<double>()) <= 1e-4);
    if (expected.contains("grad_norm"))
      CHECK(std::abs(step["grad_norm"].get<double>() / expected["grad_norm"].get<double>() - 1) <=
            1e-3);
  }
}
