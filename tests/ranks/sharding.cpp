// With --shard-weights, the training programs give what they give in one process.
#include <berth/io/safetensors.hpp>
#include <berth/tensor/host.hpp>

#include <ranks/fixture_run.hpp>

using namespace testing;
using nlohmann::json;

namespace {

std::string sharded(int ranks, const std::string& layout) {
  return finetune(ranks, layout + " --shard-weights");
}

/// Both files have the same tensors, with values that differ only by rounding.
void check_same_tensors(const std::filesystem::path& got, const std::filesystem::path& want) {
  const berth::safetensors_file own(got), other(want);
  REQUIRE(own.names() == other.names());
  for (const std::string& name : own.names()) {
    INFO(got.filename().string(), ": ", name);
    REQUIRE(own.shape_of(name) == other.shape_of(name));
    if (!own.dtype_of(name).starts_with("F")) continue;
    const auto values = [&](const berth::safetensors_file& file) {
      const auto all = to_vector(file.load<float, berth::cpu<0>>(name));
      return std::vector<double>(all.begin(), all.end());
    };
    CHECK(relative_error(values(own), values(other)) < 1e-3);
  }
}

}  // namespace

TEST_CASE("the fixture runs hold with sharded weights") {
  fixture_run("llama-tied").check(sharded(2, "cpu:0"));
  fixture_run("llama-tied-full").check(sharded(3, "cpu:0,cpu:1 --micro-batches 2"));
  fixture_run("qwen2").check(sharded(2, "cpu:0,cpu:1 --micro-batches 3 --recompute"));
  fixture_run("nf4-double").check(sharded(3, "cpu:0"));
  fixture_run("int8").check(sharded(2, "cpu:0"), 2);
  fixture_run("qwen3-moe-fp8").check(sharded(3, "cpu:0 --recompute"));
  fixture_run("qwen3-moe-full").check(sharded(2, "cpu:0"));
  for (const char* name : {"gemma4-e", "gpt-oss", "gpt-oss-full", "qwen3.5-full"})
    fixture_run(name).check(sharded(2, "cpu:0"), 2);
}

TEST_CASE("sharded weights combine with offloading and a split head") {
  fixture_run("nf4-double")
      .check(sharded(3, "cpu:0,cpu:1 --offload weights,activations --split-head"), 3);
  fixture_run("qwen3-moe-fp8").check(sharded(2, "cpu:0 --offload weights --micro-batches 3"), 3);
  fixture_run("llama-tied-full")
      .check(sharded(2, "cpu:0,cpu:1 --offload activations --split-head"), 3);
}

TEST_CASE("in f16, sharded weights give the digits of a sharded optimizer") {
  // The same sums in the same order. A tied embedding would have two sums.
  for (const char* name : {"nf4-double", "qwen3-moe-full"}) {
    fixture_run run(name);
    const auto losses = [&](const char* layout) {
      return column_of(run.train(finetune(2, layout), 4, 8, run.folder / "data.jsonl",
                                 " --dtype f16 --decay-only-matrices --weight-decay 1"),
                       "loss");
    };
    CHECK(losses("cpu:0 --shard-weights") == losses("cpu:0 --shard-optimizer"));
  }
}

TEST_CASE("sharded weights are saved whole, also if a rank has had no sequence") {
  using files = std::vector<const char*>;
  for (const auto& [name, flags, saved] :
       {std::tuple{"qwen3-moe-full", "", files{"model.safetensors"}},
        {"qwen2", " --modules-to-save embed_tokens,lm_head", {"adapter_model.safetensors"}}}) {
    fixture_run run(name);
    const scratch_folder folder;
    for (const int ranks : {1, 3}) {
      run.train(sharded(ranks, "cpu:0"), 2, 2, run.folder / "data.jsonl",
                text(flags, " --out ", shell_word(folder.path() / text(ranks))));
    }
    for (const char* file : {saved[0], "training_state.safetensors"})
      check_same_tensors(folder.path() / "3" / file, folder.path() / "1" / file);
  }
}

TEST_CASE("dpo in full resumes with its sharded reference model") {
  const auto train = [](const scratch_folder& out, int ranks, const char* more) {
    const job run(text(mpirun(ranks), shell_word(BERTH_DPO),
                       " --devices cpu:0 --full --batch 2 --lr 1e-4 --schedule constant --resume",
                       " --model ", shell_word(fixtures() / "models/qwen3"), " --data ",
                       shell_word(fixtures() / "dpo/qwen3/data.jsonl"), " --out ",
                       shell_word(out.path() / "out"), " --log ", shell_word(out.path() / "log"),
                       more));
    REQUIRE_MESSAGE(run.status == 0, run.output);
    return json_lines(out.path() / "log");
  };
  const scratch_folder alone, together;
  train(together, 3, " --shard-weights --steps 2");
  fixture_run::compare(train(together, 2, " --shard-weights --steps 4"),
                       train(alone, 1, " --steps 4"), 4);
}

TEST_CASE("a rank holds only its share of the weights, and the plan counts that") {
  for (const int ranks : {2, 3})
    job(text(mpirun(ranks), shell_word(BERTH_WORKER), " sharding cpu:0")).check_passed(ranks);
}

TEST_CASE("a rank reads only its share of a checkpoint") {
  std::string models;
  for (const char* name : {"llama-tied", "nf4-double", "gpt-oss"})
    models += " " + shell_word(fixtures() / "models" / name);
  job(text(mpirun(3), shell_word(BERTH_WORKER), " reading", models)).check_passed(3);
}

#ifdef BERTH_SIMULATED_FINETUNE
TEST_CASE("on simulated GPUs, sharded weights need no host wait, and the fixture runs hold") {
  const auto on = [](int ranks, const char* program, const char* words) {
    return text("NCCL_SOCKET_IFNAME=lo ", mpirun(ranks), shell_word(program), words);
  };
  job(on(2, BERTH_SIMULATED_WORKER, " sharding cuda:0")).check_passed(2);
  fixture_run("llama-tied-full")
      .check(on(3, BERTH_SIMULATED_FINETUNE, " --devices cuda:0,cuda:1 --shard-weights"), 2);
  fixture_run("qwen3-moe-fp8")
      .check(on(2, BERTH_SIMULATED_FINETUNE, " --devices cuda:0 --shard-weights --offload weights"),
             2);
}
#endif

#ifdef BERTH_HAS_NCCL
TEST_CASE("two NCCL ranks shard the weights" * doctest::test_suite("gpu")) {
  const std::string variables = on_real_gpus(2, berth::gpu_count());
  job(text(variables, mpirun(2), shell_word(BERTH_WORKER), " sharding cuda:0")).check_passed(2);
  for (const char* name : {"llama-tied-full", "nf4-double"})
    fixture_run(name).check(variables + sharded(2, "cuda:0"));
  fixture_run("qwen3-moe-fp8").check(variables + sharded(2, "cuda:0 --offload weights"));
}
#endif
