// The programs on AWQ, GPTQ, packed compressed-tensors, NVFP4 and MXFP4 checkpoints.
#include "finetune.hpp"

using namespace testing;

DEVICE_TEST("each packed model has its loss, and trains, merges and generates") {
  const fs::path root = fixtures() / "quantized";
  const json losses = json::parse(contents_of(root / "losses.json"));
  CHECK(losses.size() == 10);
  for (const auto& item : losses.items()) {
    INFO(item.key());
    const scratch_folder folder;
    const fs::path model = root / "models" / item.key(), log = folder.path() / "log",
                   adapter = folder.path() / "adapter", merged = folder.path() / "merged";
    const words on_rows =
        finetune + devices<D>(2) + words{"--dtype", "f32", "--data", root / "data.jsonl"};
    const auto loss_of = [&](const fs::path& which) {
      output_of(on_rows + words{"--model", which, "--eval-only", "--log", log});
      return json::parse(contents_of(log))["eval_loss"].get<double>();
    };
    const double before = item.value();
    CHECK(std::abs(loss_of(model) - before) < 1e-5);

    output_of(on_rows + words{"--model", model, "--steps", "3", "--lr", "1e-2", "--out", adapter});
    const double after = loss_of(adapter);
    CHECK(after < before - 0.05);
    output_of(finetune + words{"--model", adapter, "--dtype", "f32", "--merge", merged});
    CHECK(std::abs(loss_of(merged) - after) < 1e-4);

    std::ofstream(folder.path() / "prompts") << R"({"input_ids": [30, 89, 71]})" << "\n";
    const auto tokens_of = [&](const fs::path& which) {
      const words generate{BERTH_EXAMPLES_BUILD_DIR "/generate"};
      return json::parse(
          output_of(generate + devices<D>(1) +
                    words{"--model", which, "--data", folder.path() / "prompts", "--dtype", "f32",
                          "--new-tokens", "4", "--ignore-eos"}))["tokens"];
    };
    CHECK(tokens_of(adapter) == tokens_of(merged));
  }
}
