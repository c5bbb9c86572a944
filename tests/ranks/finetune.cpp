// finetune over several ranks gives what transformers gives in one process.
#include <berth/tensor/binding.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <ranks/fixture_run.hpp>
#include <regex>
#include <support/families.hpp>
#include <support/prompts.hpp>

using namespace testing;
using nlohmann::json;

TEST_CASE("finetune reproduces every fixture run over two or three ranks") {
  fixture_run("llama-tied").check(finetune(2, "cpu:0"));
  fixture_run("llama-tied-full").check(finetune(3, "cpu:0,cpu:1 --micro-batches 2"));
  fixture_run("llama-bf16").check(finetune(3, "cpu:0"));
  fixture_run("qwen2").check(finetune(2, "cpu:0,cpu:1 --micro-batches 3"));
  fixture_run("qwen3").check(finetune(3, "cpu:0 --micro-batches 2"));
  fixture_run("nf4-double").check(finetune(3, "cpu:0,cpu:1"));
  fixture_run("int8").check(finetune(2, "cpu:0"));
  fixture_run("fp8-channel").check(finetune(2, "cpu:0,cpu:1"));
}

TEST_CASE("a split head holds over two or three ranks, also with ZeRO-1") {
  fixture_run("llama-tied-full").check(finetune(3, "cpu:0,cpu:1 --split-head --shard-optimizer"));
  fixture_run("qwen3-moe-full").check(finetune(2, "cpu:0,cpu:1 --split-head"));
  fixture_run("nf4-double").check(finetune(2, "cpu:0,cpu:1,cpu:2 --split-head"));
}

TEST_CASE("8-bit AdamW takes the same steps with any sharding, and resumes") {
  const fixture_run run("llama-tied-full");
  const auto steps_in = [&](const scratch_folder& out, const std::string& command, int steps) {
    const job done =
        run.attempt(command, steps, 8, run.folder / "data.jsonl",
                    text(" --adamw-8bit --resume --log ", shell_word(out.path() / "log"), " --out ",
                         shell_word(out.path() / "out")));
    REQUIRE_MESSAGE(done.status == 0, done.output);
    return json_lines(out.path() / "log");
  };
  const scratch_folder whole, parted;
  const json want = steps_in(whole, finetune(1, "cpu:0"), 6);
  const double plain = run.expected["steps"][5]["grad_norm"],
               gap = std::abs(want[5]["grad_norm"].get<double>() / plain - 1);
  CHECK_MESSAGE((gap > 1e-4 && gap < 0.01), gap);
  steps_in(parted, finetune(3, "cpu:0 --shard-optimizer"), 2);
  steps_in(parted, finetune(2, "cpu:0,cpu:1 --shard-weights --split-head --offload activations"),
           4);
  fixture_run::compare(steps_in(parted, finetune(1, "cpu:0"), 6), want, 6);
}

TEST_CASE("finetune reproduces fixture runs with offloading over two or three ranks") {
  fixture_run("llama-bf16").check(finetune(2, "cpu:0 --offload weights --micro-batches 2"));
  fixture_run("nf4-double").check(finetune(3, "cpu:0,cpu:1 --offload weights,activations"));
  fixture_run("qwen3-moe-full").check(finetune(2, "cpu:0 --offload activations --shard-optimizer"));
}

TEST_CASE("finetune reproduces each family's run over two ranks") {
  for (const std::string& name : family_runs({"qwen3-moe", "qwen3-moe-fp8", "qwen3-moe-full"}))
    fixture_run(name).check(finetune(2, "cpu:0"));
}

#ifdef BERTH_WITH_PNG
TEST_CASE("finetune reproduces both runs of Qwen2.5-VL over two ranks") {
  fixture_run("qwen2.5-vl").check(finetune(2, "cpu:0,cpu:1"));
  fixture_run("qwen2.5-vl-vision").check(finetune(2, "cpu:0"));
}

TEST_CASE("a rank without an image stays in step with a tower that learns") {
  fixture_run run("qwen2.5-vl");  // the first sequence has images, and the second has none
  run.expected["adapter"] = nullptr;
  const auto steps_on = [&](int ranks, const char* layout) {
    return run.train(finetune(ranks, layout), 4, 2, run.folder / "data.jsonl");
  };
  const json want = steps_on(1, "cpu:0");
  fixture_run::compare(steps_on(2, "cpu:0,cpu:1"), want, 4);
  fixture_run::compare(steps_on(3, "cpu:0 --shard-optimizer"), want, 4);
  fixture_run::compare(steps_on(3, "cpu:0,cpu:1 --shard-weights"), want, 4);
}

TEST_CASE("a damaged image on one rank stops all, and names its sequence") {
  const fixture_run run("qwen2.5-vl");
  const scratch_folder copy;
  std::filesystem::copy(run.folder, copy.path(), std::filesystem::copy_options::recursive);
  std::filesystem::resize_file(copy.path() / "images/3x5.png", 1000);
  const job failed = run.attempt(finetune(2, "cpu:0"), 1, 2, copy.path() / "data.jsonl", "");
  CHECK(failed.status != 0);
  check_mentions(failed.output, {"line 1", "3x5.png", "damaged"});
}
#endif

TEST_CASE("the routers' loss does not depend on the ranks, even if one has no sequence") {
  fixture_run run("qwen3-moe-full");
  const auto steps_on = [&](int ranks) {
    return run.train(finetune(ranks, "cpu:0"), 3, 2, run.folder / "data.jsonl", " --router-loss 1");
  };
  const json want = steps_on(1);
  const std::vector<json> got = steps_on(3);
  fixture_run::compare(got, want, 3);
  for (const char* key : {"router_loss", "busiest_expert", "idle_experts"})
    CHECK(got[2][key].get<double>() == doctest::Approx(want[2][key].get<double>()));
}

TEST_CASE("dpo takes PyTorch's steps over two ranks") {
  const scratch_folder out;
  const auto pairs = fixtures() / "dpo/qwen3";
  const job run(text(mpirun(2), shell_word(BERTH_DPO),
                     " --devices cpu:0,cpu:1 --no-shuffle --steps 8 --batch 4 --beta 0.2 --lr 1e-3",
                     " --model ", shell_word(fixtures() / "models/qwen3"), " --adapter ",
                     shell_word(fixtures() / "train/qwen3/adapter"), " --data ",
                     shell_word(pairs / "data.jsonl"), " --log ", shell_word(out.path() / "log")));
  REQUIRE_MESSAGE(run.status == 0, run.output);
  fixture_run::compare(json_lines(out.path() / "log"),
                       json::parse(std::ifstream(pairs / "expected.json"))["steps"], 8);
}

TEST_CASE("under mpirun, finetune names the setting that gives its ranks time to save") {
  const scratch_folder out;
  const job run(text(finetune(2, "cpu:0"), " --steps 1 --out ", shell_word(out.path())));
  CHECK(run.says("--mca odls_base_sigkill_timeout 60"));
}

TEST_CASE("finetune resumes on another number of ranks") {
  fixture_run run("llama-tied-full");
  const scratch_folder folder;
  const auto part = [&](const std::string& command, int steps) {
    return run.train(command, steps, 8, run.folder / "data.jsonl",
                     " --resume --out " + shell_word(folder.path()));
  };
  auto log = part(finetune(2, "cpu:0,cpu:1"), 3);
  for (const json& step : part(finetune(3, "cpu:0"), 8)) log.push_back(step);
  fixture_run::compare(log, run.expected["steps"], 8);
}

TEST_CASE("the fixture runs hold with a sharded optimizer") {
  for (const char* name : {"llama-tied-full", "nf4-double"}) {
    fixture_run run(name);
    run.check(finetune(2, "cpu:0,cpu:1 --shard-optimizer"));
    run.check(finetune(3, "cpu:0 --shard-optimizer"));
    const std::string flags = " --dtype f16 --decay-only-matrices --weight-decay 1";
    for (const int ranks : {2, 3}) {
      const auto in_f16 = [&](const char* layout) {
        return run.train(finetune(ranks, layout), 4, 8, run.folder / "data.jsonl", flags);
      };
      fixture_run::compare(in_f16("cpu:0 --shard-optimizer"), in_f16("cpu:0"), 4);
    }
  }
}

TEST_CASE("the plan counts only a rank's share of a sharded optimizer") {
  const auto planned = [](const char* layout) {
    const job run(finetune(3, layout) + " --steps 0");
    std::smatch found;
    REQUIRE_MESSAGE(
        std::regex_search(run.output, found, std::regex(R"(head +\S+ MiB +\S+ MiB +(\S+) MiB)")),
        run.output);
    return std::stod(found[1]);
  };
  CHECK(planned("cpu:0 --shard-optimizer") == doctest::Approx(planned("cpu:0") / 3).epsilon(0.03));
}

TEST_CASE(
    "a save of sharded state resumes after kill -9, on other ranks, with or without the flag") {
  for (const auto& [name, sharding] :
       {std::pair<std::string, std::string>{"llama-tied-full", "--shard-optimizer"},
        {"qwen2", "--shard-optimizer"},
        {"qwen3-moe-full", "--shard-weights"},
        {"nf4-double", "--shard-weights"}}) {
    fixture_run run(name);
    const scratch_folder folder;
    const auto log = folder.path() / "log", data = run.folder / "data.jsonl";
    const std::string flags =
        text(" --resume --save-every 1 --keep-best --eval ", shell_word(data), " --out ",
             shell_word(folder.path() / "out"), " --log ", shell_word(log));
    // Rank 1 is killed once the log has a line more than it had.
    const std::string killing = text(
        mpirun(3),
        "sh -c 'had=$(cat \"$0\" 2>/dev/null | wc -l); [ $OMPI_COMM_WORLD_RANK != 1 ] || "
        "(until [ $(cat \"$0\" 2>/dev/null | wc -l) -gt $((had + 1)) ]; do sleep 0.002; done; kill "
        "-9 $$) & exec \"$@\"' ",
        shell_word(log), " ", shell_word(BERTH_FINETUNE), " --devices cpu:0 ", sharding);
    run.train(finetune(2, "cpu:0"), 1, 8, data, flags);
    CHECK(run.attempt(killing, 1000, 8, data, flags).status != 0);
    const auto reached = static_cast<int>(json_lines(log).size());
    run.train(finetune(2, "cpu:0,cpu:1 " + sharding), reached + 1, 8, data, flags);
    run.train(finetune(1, "cpu:0"), std::max(reached + 2, 8), 8, data, flags);
    auto steps = json_lines(log);
    steps.resize(8);
    fixture_run::compare(steps, run.expected["steps"], 8);
    CHECK(exists(folder.path() / "out/best/training_state.safetensors"));
  }
}

TEST_CASE("finetune takes ranks with very few tokens or none or no sequence") {
  // Two sequences a step for three ranks: a long sequence beside one with 1 counted token, then
  // with none.
  fixture_run run("llama-tied-full");
  const scratch_folder folder;
  const auto data = folder.path() / "data.jsonl";
  const auto rows = json_lines(run.folder / "data.jsonl");
  const json one{{"input_ids", {5, 6, 7}}, {"labels", {-100, -100, 7}}};
  const json none{{"input_ids", {5, 6, 7}}, {"labels", {5, -100, -100}}};
  std::ofstream(data) << rows[0] << '\n'
                      << one << '\n'
                      << none << '\n'
                      << rows[1] << '\n'
                      << one << '\n'
                      << rows[2] << '\n';
  const json alone = run.train(shell_word(BERTH_FINETUNE) + " --devices cpu:0", 3, 2, data);
  fixture_run::compare(run.train(finetune(3, "cpu:0,cpu:1"), 3, 2, data), alone, 3);
}

TEST_CASE("finetune refuses ranks that differ in their flags or type") {
  for (const char* flags :
       {"--seed $R", "--clip $R", "--dtype $([ $R = 0 ] && echo f32 || echo bf16)"}) {
    const job run(text(mpirun(2), "sh -c 'R=$OMPI_COMM_WORLD_RANK; exec \"$@\" ", flags, "' sh ",
                       shell_word(BERTH_FINETUNE), " --devices cpu:0 --steps 1"));
    run.check_failed({"the ranks differ"});
  }
}

TEST_CASE("finetune's ranks let the first checkpoint the steps before a loss that is not finite") {
  for (const char* layout : {"cpu:0", "cpu:0 --shard-optimizer", "cpu:0 --shard-weights"}) {
    const scratch_folder out;
    const job run(text(finetune(2, layout), " --lr 1e37 --out ", shell_word(out.path())));
    run.check_failed({"step 2 is not finite", "saved step 1"});
    CHECK(exists(out.path() / "failed/training_state.safetensors"));
  }
}

#ifdef BERTH_SIMULATED_FINETUNE
TEST_CASE("finetune's rank 3 touches only its own GPUs") {
  fixture_run run("llama-tied");
  run.check(text("NCCL_SOCKET_IFNAME=lo ", mpirun(4), shell_word(BERTH_SIMULATED_FINETUNE),
                 " --devices cuda:0,cuda:1"),
            2);
  check_mentions(run.output, {"rank 3 touched cards 3 7."});
  run.check(text("NCCL_SOCKET_IFNAME=lo ", mpirun(2), shell_word(BERTH_SIMULATED_FINETUNE),
                 " --devices cuda:0 --shard-optimizer"),
            2);
  run.check(text("NCCL_SOCKET_IFNAME=lo ", mpirun(2), shell_word(BERTH_SIMULATED_FINETUNE),
                 " --devices cuda:0 --offload weights,activations --micro-batches 2"),
            2);
}
#endif

#ifdef BERTH_TORCHRUN
TEST_CASE("two NCCL ranks under torchrun reproduce a fixture run" * doctest::test_suite("gpu")) {
  fixture_run("llama-tied")
      .check(text(on_real_gpus(2, berth::gpu_count()), shell_word(BERTH_TORCHRUN),
                  " --nproc-per-node 2 --master-addr 127.0.0.1 --no-python ",
                  shell_word(BERTH_FINETUNE), " --devices cuda:0"));
}
#endif
