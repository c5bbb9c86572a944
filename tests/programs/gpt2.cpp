// gpt2 on a tiny checkpoint. tests/reference holds it against transformers on a real one.
#include <berth/io/checkpoint.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/tensor/create.hpp>

#include "support/program.hpp"

using namespace testing;

namespace {

struct tiny_gpt2 : scratch_folder {
  explicit tiny_gpt2(const std::string& left_out = {}) {
    berth::safetensors_writer writer;
    std::uint64_t seed = 0;
    const auto add = [&](const std::string& name, const berth::shape& extents, float mean = 0) {
      if (name == left_out) return;
      writer.add("transformer." + name,
                 berth::random_normal<float, berth::cpu<0>>(extents, ++seed, mean, 0.3F));
    };
    const auto add_norm = [&](const std::string& name) {
      add(name + ".weight", {8}, 1);
      add(name + ".bias", {8});
    };
    const auto add_conv = [&](const std::string& name, std::int64_t in, std::int64_t out) {
      add(name + ".weight", {in, out});
      add(name + ".bias", {out});
    };
    add("wte.weight", {11, 8});
    add("wpe.weight", {6, 8});
    add_norm("ln_f");
    for (const std::string block : {"h.0.", "h.1.", "h.2."}) {
      add_norm(block + "ln_1");
      add_norm(block + "ln_2");
      add_conv(block + "attn.c_attn", 8, 24);
      add_conv(block + "attn.c_proj", 8, 8);
      add_conv(block + "mlp.c_fc", 8, 32);
      add_conv(block + "mlp.c_proj", 32, 8);
    }
    add("h.0.attn.bias", {1, 1, 6, 6});
    writer.save(path() / "model.safetensors");
    std::ofstream(path() / "config.json")
        << R"({"model_type": "gpt2", "n_layer": 3, "n_head": 2, "n_embd": 8, "n_positions": 6,
               "vocab_size": 11, "layer_norm_epsilon": 1e-5})";
  }

  /// Each step has the same four sequences.
  outcome train(const std::filesystem::path& model, int steps, const char* out) const {
    std::ofstream data(path() / "data.jsonl");
    for (int step = 0; step < steps; ++step) {
      for (const char* ids : {"[1,5,9,2]", "[3,3]", "[10,0,4,7,8,6]", "[2,1,2]"})
        data << R"({"input_ids":)" << ids << "}\n";
    }
    data.close();
    return running_program(
               {BERTH_EXAMPLES_BUILD_DIR "/gpt2", model, path() / "data.jsonl", path() / out})
        .wait();
  }
};

}  // namespace

TEST_CASE("gpt2 takes transformers' steps, and goes on from what it saved") {
  const tiny_gpt2 model;
  const outcome result = model.train(model.path(), 3, "three");
  check_mentions(result.error, {"unused: transformer.h.0.attn.bias"});
  // From GPT2LMHeadModel and torch.optim.AdamW on these weights, as tests/reference trains them.
  const std::vector<double> want{2.362145, 2.360420, 2.358695};
  CHECK(largest_error(losses_in(result), want) < 1e-5);

  REQUIRE(model.train(model.path(), 2, "two").code == 0);
  CHECK(largest_error(losses_in(model.train(model.path() / "two", 1, "again")), {want[2]}) < 1e-5);

  const berth::checkpoint before(model.path());
  const berth::checkpoint after(model.path() / "three");
  CHECK(after.names().size() == before.names().size() - 1);
  for (const std::string& name : after.names()) {
    INFO(name);
    CHECK(after.fingerprint(name) != before.fingerprint(name));
  }
}

TEST_CASE("gpt2 names the tensor that a checkpoint lacks, and saves nothing") {
  const tiny_gpt2 model("h.2.mlp.c_fc.bias");
  check_refusal(model.train(model.path(), 1, "out"), {"lacks transformer.h.2.mlp.c_fc.bias"});
  CHECK_FALSE(exists(model.path() / "out"));
  check_refusal(model.train(fixtures() / "models/llama-tied", 1, "out"), {"not a GPT-2"});
}

TEST_CASE("the examples of whole models have at most 100 lines, and use only the public API") {
  const auto root = std::filesystem::path(BERTH_TEST_FIXTURES).parent_path().parent_path();
  for (const char* name : {"gpt2.cpp", "whisper.cpp"}) {
    const std::string source = contents_of(root / "examples" / name);
    check_mentions(source, {"int main"});
    CHECK(std::count(source.begin(), source.end(), '\n') <= 100);
    CHECK(source.find("detail") == std::string::npos);
  }
}
