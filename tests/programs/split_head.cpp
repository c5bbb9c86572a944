// finetune's --split-head: the fixtures, saves and merges.
#include "finetune.hpp"

using namespace testing;

namespace {

const words split_head{"--split-head"};

}  // namespace

DEVICE_TEST("the LoRA, full, quantized and experts' fixtures hold with a split head") {
  // Gemma 2 caps its logits and scales its tied embedding, and Granite scales the logits.
  int count = 1;
  for (const char* name : {"llama-bf16", "llama-tied", "llama-tied-full", "nf4-double", "qwen3-moe",
                           "qwen3-moe-full", "gemma2", "granite"}) {
    count = count % 3 + 1;
    INFO(std::string(name), " on ", count + 1, " devices");
    const fixture_run run(name);
    check_steps(
        run.train(eight_steps + devices<D>(count + 1) + split_head + words{"--micro-batches", "5"}),
        run.expected["steps"]);
    if (std::ranges::count(all_runs, name) > 0) CHECK(final_weight_error(run) < 1e-3);
  }
}

DEVICE_TEST("in f16 and bf16, a split head's losses stay within 2%") {
  for (const auto& [name, type] :
       {std::pair("llama-tied-full", "f16"), {"nf4-double", "f16"}, {"llama-bf16", "bf16"}}) {
    const fixture_run run(name);
    const std::vector<json> steps =
        run.train(eight_steps + devices<D>(2) + split_head + words{"--dtype", type});
    REQUIRE(steps.size() == 8);
    for (std::size_t i = 0; i < 8; ++i)
      CHECK(
          std::abs(steps[i]["loss"].get<double>() / run.expected["steps"][i]["loss"].get<double>() -
                   1) < 0.02);
  }
}

TEST_CASE("a run resumes with or without a split head, also after kill -9") {
  const fixture_run run("llama-tied-full");
  const words resumed = eight_steps + words{"--resume", "--save-every", "1"};
  running_program first(
      run.command(resumed + devices<berth::cpu<0>>(3) + split_head + words{"--steps", "5"}));
  run.await_step(3);
  check_mentions(first.stop(SIGKILL).out, {"embedding shard", "head shard"});
  run.train(resumed + words{"--steps", "6"});
  check_steps(run.train(resumed + devices<berth::cpu<0>>(2) + split_head), run.expected["steps"]);
  CHECK(final_weight_error(run) < 1e-3);
}

TEST_CASE("an adapter that trains a split head saves it whole, and evaluates and merges") {
  for (const char* model : {"llama-tied", "llama-bf16"}) {
    INFO(std::string(model));
    const scratch_folder folder;
    const fs::path log = folder.path() / "log", whole = folder.path() / "whole",
                   split = folder.path() / "split", merged = folder.path() / "merged";
    const words on_rows =
        finetune + devices<berth::cpu<0>>(3) +
        words{"--dtype", "f32", "--data", fixtures() / "train" / model / "data.jsonl"};
    const words train =
        on_rows +
        words{"--model",           fixtures() / "models" / model, "--steps", "2", "--lr", "1e-2",
              "--modules-to-save", "embed_tokens,lm_head",        "--out"};
    output_of(train + words{whole});
    output_of(train + words{split} + split_head);
    const auto loss_of = [&](const fs::path& which, const words& more) {
      output_of(on_rows + words{"--model", which, "--eval-only", "--batch", "64", "--log", log} +
                more);
      return json::parse(contents_of(log))["eval_loss"].get<double>();
    };
    const double want = loss_of(whole, {});
    CHECK(std::abs(loss_of(split, split_head) - want) < 1e-4);
    output_of(finetune + words{"--model", split, "--dtype", "f32", "--merge", merged});
    CHECK(std::abs(loss_of(merged, {}) - want) < 1e-4);
  }
}
