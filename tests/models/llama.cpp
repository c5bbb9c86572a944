#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include <fstream>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

json json_in(const std::filesystem::path& path) { return json::parse(std::ifstream(path)); }

decoder_config parsed(const json& config) {
  return decoder_weights<llama_family>(config, 1).config();
}

/// A copy of a fixture's folder, with `changes` merged into one of its JSON files.
struct edited_copy : scratch_folder {
  edited_copy(const std::string& fixture, const char* file, const json& changes) {
    for (const auto& entry : std::filesystem::directory_iterator(fixtures() / fixture)) {
      if (entry.path().filename() != file)
        create_symlink(absolute(entry.path()), path() / entry.path().filename());
    }
    json contents = json_in(fixtures() / fixture / file);
    contents.update(changes);
    std::ofstream(path() / file) << contents;
  }
};

}  // namespace

DEVICE_TEST("a split model's first step has the loss and gradient norm of transformers") {
  for (const std::string& run :
       std::vector<std::string>{"nf4-double", "llama-tied-full", "qwen3"}) {
    CAPTURE(run);
    const auto folder = fixtures() / "train" / run;
    const json expected = json_in(folder / "expected.json");
    std::optional<peft_adapter> adapter;
    decoder_options options{.full = expected["adapter"].is_null(), .recompute = run == "qwen3"};
    if (!options.full) options.adapter = &adapter.emplace(folder / "adapter");
    const decoder<llama_family, float, D, Other> model(
        checkpoint(fixtures() / expected["model"].get<std::string>()), options);

    const token_dataset data(folder / "data.jsonl");
    const std::vector<token_row> rows{data[0], data[1], data[2], data[3],
                                      data[4], data[5], data[6], data[7]};
    std::vector batches{pack_rows<D>(std::span(rows).first(3)),
                        pack_rows<D>(std::span(rows).subspan(3))};
    const json& step = expected["steps"][0];
    REQUIRE(batches[0].counted + batches[1].counted == step["tokens"]);
    batches[0].n_items = batches[1].n_items = full<std::int64_t, D>({}, step["tokens"]);
    CHECK(std::abs(to_scalar(model.make_pipeline().train(batches)) - step["loss"].get<double>()) <
          1e-5);
    CHECK(std::abs(to_scalar(clip_grad_norm<D>(model.parameters(), 1)) /
                       step["grad_norm"].get<double>() -
                   1) < 1e-5);
  }
}

TEST_CASE("each stage holds its own blocks, and a bad split is refused") {
  const decoder_weights<llama_family> weights = checkpoint(fixtures() / "models/llama-bf16");
  const decoder<llama_family, float, cpu<0>, cpu<1>> model(
      weights, {.blocks = {1, 3}, .lora = lora_options{.targets = {"q_proj"}}});
  const auto second = boost::hana::at_c<1>(model.stages());
  CHECK((second.first_block() == 1 && second.blocks() == 3 && model.parameters().size() == 8));
  CHECK(second.parameters()[0].name() == "model.layers.1.self_attn.q_proj.adapter.a");
  CHECK(second.parameters()[0].as<float, cpu<1>>().shape() == shape{16, 64});

  const auto refusal = [](const decoder_weights<llama_family>& source,
                          const decoder_options& options) {
    return message_of<usage_error>(
        [&] { decoder<llama_family, float, cpu<0>, cpu<1>>(source, options); });
  };
  check_mentions(refusal(weights, {.blocks = {1, 2}}), {"3 blocks", "4 blocks"});
  check_mentions(refusal(weights, {.lora = lora_options{.targets = {"q_proj", "lm_head"}}}),
                 {"lm_head"});
  check_mentions(refusal(checkpoint(fixtures() / "models/int8"), {.full = true}),
                 {"quantized", "adapter"});
}

TEST_CASE("what berth does not implement in a model is refused by name") {
  const auto open = [](const char* model, const char* changes) {
    const edited_copy copy(std::string("models/") + model, "config.json", json::parse(changes));
    return message_of<file_error>([&] { decoder_weights<llama_family>{checkpoint(copy.path())}; });
  };
  const std::vector<std::pair<const char*, const char*>> refused{
      {R"({"model_type":"gemma2"})", "gemma2"},
      {R"({"vision_config":{}})", "vision"},
      {R"({"num_experts":8})", "mixture of experts"},
      {R"({"architectures":["Qwen2ForSequenceClassification"]})", "SequenceClassification"},
      {R"({"hidden_act":"gelu"})", "hidden_act"},
      {R"({"use_sliding_window":true,"layer_types":["full_attention"]})", "each of the 3 blocks"},
      {R"({"attention_dropout":0.1})", "attention_dropout"},
      {R"({"rope_scaling":{"type":"longrope","factor":4}})", "longrope"},
      {R"({"rope_parameters":{"rope_type":"dynamic","factor":2}})", "dynamic"},
      {R"({"partial_rotary_factor":0.5,"rope_scaling":{"type":"linear","factor":2}})",
       "partial_rotary_factor"},
      {R"({"hidden_size":null})", "hidden_size is missing"},
      {R"({"vocab_size":"300"})", "vocab_size"},
      {R"({"num_key_value_heads":3})", "num_key_value_heads"},
      {R"({"intermediate_size":97})", "mlp.down_proj.weight has shape [64, 96]"},
      {R"({"num_hidden_layers":4})", "model.layers.3"},
      {R"({"num_hidden_layers":2})", "model.layers.2"},
      {R"({"model_type":"llama"})", "bias"}};
  for (const auto& [changes, word] : refused) check_mentions(open("qwen2", changes), {word});
  CHECK(
      open("qwen2", R"({"use_sliding_window":false,"sliding_window":4096,"rope_scaling":null})") ==
      "nothing was thrown");
}

TEST_CASE("a stored head that differs from the embedding is used, although the model is tied") {
  const checkpoint tied(fixtures() / "models/llama-tied");
  for (const float factor : {1.0F, 2.0F}) {
    const scratch_folder folder;
    safetensors_writer writer;
    for (const std::string& name : tied.names()) writer.add(name, tied.load<bf16, cpu<0>>(name));
    writer.add("lm_head.weight", tied.load<bf16, cpu<0>>("model.embed_tokens.weight") * factor);
    writer.save(folder.path() / "model.safetensors");
    std::ofstream(folder.path() / "config.json") << tied.config();
    const decoder_weights<llama_family> weights = checkpoint(folder.path());
    CHECK(weights.config().tied == (factor == 1));
    CHECK(weights.config_json()["tie_word_embeddings"] == (factor == 1));
  }
}

TEST_CASE("both spellings of the RoPE settings give the same frequencies") {
  json config = json_in(fixtures() / "models/llama-tied/config.json");
  const std::vector<float> old_style = parsed(config).rope.frequencies;
  config["rope_parameters"] = config["rope_scaling"];
  config["rope_parameters"]["rope_theta"] = config["rope_theta"];
  config.erase("rope_scaling");
  config.erase("rope_theta");
  CHECK(parsed(config).rope.frequencies == old_style);
  CHECK(old_style.front() == 1);
  CHECK(old_style.back() / std::pow(500, -14.0 / 16) == doctest::Approx(1.0 / 8));
}

TEST_CASE("what berth does not implement in an adapter is refused by name") {
  const auto open = [](const char* changes, const char* model = "llama-bf16") {
    const edited_copy copy("train/llama-bf16/adapter", "adapter_config.json", json::parse(changes));
    return message_of([&] {
      const peft_adapter adapter(copy.path());
      const decoder<llama_family, float, cpu<0>, cpu<1>> loaded(
          checkpoint(fixtures() / "models" / model), {.adapter = &adapter});
    });
  };
  for (const char* changes :
       {R"({"use_dora":true})", R"({"rank_pattern":{"q_proj":0}})",
        R"({"alpha_pattern":{"(?i)q_proj":9}})", R"({"bias":"all"})", R"({"lora_bias":true})",
        R"({"modules_to_save":["lm_head"]})", R"({"init_lora_weights":"pissa"})",
        R"({"peft_type":"IA3"})", R"({"task_type":"SEQ_CLS"})"}) {
    check_mentions(open(changes), {"adapter_config.json", json::parse(changes).begin().key()});
  }
  check_mentions(open(R"({"r":8})"), {"lora_A", "[4, 128]", "[8, 128]"});
  check_mentions(open(R"({"target_modules":["q_proj"]})"), {"down_proj"});
  check_mentions(open("{}", "nf4-double"), {"down_proj", "264"});
  CHECK(open(R"({"target_modules":".*_proj","use_rslora":true})") == "nothing was thrown");
  CHECK(lora_options{.rank = 4, .alpha = 8, .rank_stabilized = true}.scale() == 4);
}

TEST_CASE("an adapter that is given the options of another rank is saved with their scale") {
  const peft_adapter start(fixtures() / "train/llama-bf16/adapter");
  const decoder_weights<llama_family> weights = checkpoint(fixtures() / "models/llama-bf16");
  for (const bool stabilized : {false, true}) {
    const lora_options given{.rank = 16, .alpha = 8, .rank_stabilized = stabilized};
    const decoder<llama_family, float, cpu<0>, cpu<1>> model(weights,
                                                             {.lora = given, .adapter = &start});
    const scratch_folder folder;
    save_adapter(folder.path(), model.parameters(), given, "base");
    const lora_options saved = peft_adapter(folder.path()).options();
    CHECK(saved.rank == 4);
    CHECK(saved.scale() == given.scale());
  }
}

TEST_CASE("a configuration that is built in C++ reads as it does from a file") {
  json config = json_in(fixtures() / "models/llama-tied/config.json");
  config["pad_token_id"] = 3;
  CHECK(parsed(config).padding_id == 3);
  config["pad_token_id"] = -1;
  CHECK(parsed(config).padding_id == config["vocab_size"].get<int>() - 1);
}

TEST_CASE("sequences are packed without padding, and partitioned evenly") {
  const std::vector<std::int32_t> ids{5, 6, 7, 8};
  const std::vector<std::int32_t> labels{5, -100, 7, 8};
  const auto row = [&](std::size_t length) {
    return token_row{std::span(ids).first(length), std::span(labels).first(length)};
  };
  const std::vector rows{row(1), row(4), row(3)};
  const auto batch = pack_rows<cpu<0>>(rows);
  CHECK(to_vector(batch.targets) == std::vector{-100, -100, 7, 8, -100, -100, 7, -100});
  CHECK(to_vector(batch.positions) == std::vector{0, 0, 1, 2, 3, 0, 1, 2});
  CHECK(batch.counted == 3);
  CHECK(deal_rows(rows, 2) == std::vector<std::vector<std::size_t>>{{1}, {2, 0}});
}
