// The built-in families against transformers' stored results, and what `decoder` adds to them.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <parallel/llama_run.hpp>
#include <set>

#include "support/families.hpp"
#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

using any_weights = decoder_weights<any_family>;
using host_model = decoder<any_family, float, cpu<0>, cpu<1>>;

std::filesystem::path folder_of(const std::string& name) { return fixtures() / "models" / name; }

/// The configuration of a fixture, with `changes`, and without the keys in `erased`.
json changed(const std::string& name, const char* changes,
             const std::vector<std::string>& erased = {}) {
  json config = json::parse(std::ifstream(folder_of(name) / "config.json"));
  for (const std::string& key : erased) config.erase(key);
  config.update(json::parse(changes));
  return config;
}

double loss_of(const any_weights& weights) {
  return to_scalar(
      host_model(weights).make_pipeline().forward(made_up_batches<cpu<0>>({{40, 9}}))[0]);
}

}  // namespace

DEVICE_TEST("each family's first step has the loss and gradient norm of transformers") {
  for (const std::string& name : family_runs()) {
    CAPTURE(name);
    const auto folder = fixtures() / "train" / name;
    const json expected = json::parse(std::ifstream(folder / "expected.json"));
    const json& step = expected["steps"][0];
    std::optional<peft_adapter> adapter;
    if (!expected["adapter"].is_null()) adapter.emplace(folder / "adapter");
    const decoder<any_family, float, D, Other> model(checkpoint(folder_of(name)),
                                                     {.adapter = adapter ? &*adapter : nullptr,
                                                      .full = !adapter,
                                                      .recompute = name != "gemma2"});
    const token_dataset data(folder / "data.jsonl");
    std::vector<token_row> rows(8);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = data[i];
    const auto loss = model.make_pipeline().train({pack_rows<D>(rows)});
    CHECK(std::abs(to_scalar(loss) - step["loss"].get<double>()) < 1e-5);
    if (expected.contains("gradients")) {
      const safetensors_file file(folder / expected["gradients"]["file"].get<std::string>());
      for (const std::string& own : file.names()) {
        CAPTURE(own);
        const auto found = std::ranges::find(model.parameters(), own, &parameter::name);
        REQUIRE(found != model.parameters().end());
        CHECK(relative_error(doubles(found->gradient()), values_of(file.load<float, cpu<0>>(own))) <
              1e-4);
      }
    }
    CHECK(to_scalar(clip_grad_norm<D>(model.parameters(), 1)) ==
          doctest::Approx(step["grad_norm"].get<double>()).epsilon(1e-5));
  }
}

TEST_CASE("a family in any quantized format computes with the values of that format") {
  using enum quant_format;
  for (const std::string& name : families_to_sweep()) {
    for (const quant_format format : {nf4, nf4_double, fp4, int8, fp8}) {
      INFO(name, " in ", std::string(to_string(format)));
      const any_weights packed = checkpoint(folder_of(name), {.quantize = format});
      const scratch_folder folder;
      safetensors_writer writer;
      std::set<std::string> quantized;
      for (const auto& [tensor_name, extents] : packed.tensor_shapes()) {
        const auto stored = packed.load_weight<float, cpu<0>>(tensor_name);
        if (stored.is_quantized()) quantized.insert(tensor_name);
        const auto values =
            stored.is_quantized() ? dequantize<float>(stored.packed()) : stored.plain();
        // A quantized stack has its outputs first, unlike gpt-oss's plain ones.
        writer.add(tensor_name, values.shape() == extents ? values : transpose(values));
      }
      writer.save(folder.path() / "model.safetensors");
      std::ofstream(folder.path() / "config.json") << packed.config_json();
      const host_model adapted(packed, {.lora = lora_options{.rank = 1}});
      std::size_t matrices = 0;
      for (const parameter& each : adapted.parameters()) {
        if (!each.name().ends_with(".adapter.a") || is_stored_quantized(name)) continue;
        const std::string module = each.name().substr(0, each.name().rfind(".adapter."));
        matrices += 1;
        CHECK(quantized.contains(detail::hub_name(module) + ".weight"));
      }
      CHECK((packed.expert_layers() > 0 || matrices == quantized.size()));
      CHECK(std::abs(loss_of(packed) - loss_of(checkpoint(folder.path()))) < 1e-5);
    }
  }
}

TEST_CASE("no family's planned memory is below its peak, or far above") {
  const lora_options adapters{.rank = 4, .dropout = 0.1};
  for (const std::string& name : families_to_sweep()) {
    const any_weights plain = checkpoint(folder_of(name));
    const any_weights packed = checkpoint(folder_of(name), {.quantize = quant_format::nf4});
    const row_lengths lengths{{80, 48}, {30, 30, 30, 30, 8}, {80}};
    for (const bool recompute : {false, true}) {
      if (!is_stored_quantized(name)) {
        check_estimate<float, cpu<0>, cpu<1>>(name + ", full", plain,
                                              {.full = true, .recompute = recompute}, lengths, 1.3);
      }
      check_estimate<bf16, cpu<0>, cpu<1>>(name + ", adapted", recompute ? plain : packed,
                                           {.lora = adapters, .recompute = recompute}, lengths,
                                           1.3);
    }
  }
}

TEST_CASE("the spellings of transformers 4 and 5 describe the same model") {
  const auto same = [](const char* name, const char* changes,
                       const std::vector<std::string>& erased) {
    CAPTURE(changes);
    CHECK(loss_of({changed(name, changes, erased), 1}) == loss_of({changed(name, "{}"), 1}));
    CHECK(loss_of({changed(name, "{}", erased), 1}) != loss_of({changed(name, "{}"), 1}));
  };
  same("gemma3", R"({"rope_parameters": {
         "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 20000.0},
         "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}})",
       {"rope_scaling", "rope_theta", "rope_local_base_freq"});
  same("gemma3", R"({"layer_types":
         ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]})",
       {"sliding_window_pattern"});
  same("qwen2-yarn", R"({"rope_parameters": {"rope_type": "yarn", "factor": 4.0,
         "original_max_position_embeddings": 320, "rope_theta": 200.0}})",
       {"rope_scaling", "rope_theta"});
}

TEST_CASE("Gemma 4's sizes may be given for each block, and its checkpoint may be of text alone") {
  const json usual = changed("gemma4", "{}");
  json text = usual["text_config"];
  text.erase("global_head_dim");
  text.erase("num_global_key_value_heads");
  const json full{{"head_dim", 32}, {"num_key_value_heads", 1}};
  text["per_layer_config"] = {{"01", full}, {"3", full}};
  CHECK(loss_of({text, 1}) == loss_of({usual, 1}));
}

TEST_CASE("shared keys and values give the same gradients wherever the split falls") {
  const any_weights weights = checkpoint(folder_of("gemma4-e"));
  const auto gradients = [&](std::int64_t first, bool recompute) {
    const host_model model(weights,
                           {.blocks = {first, 6 - first}, .full = true, .recompute = recompute});
    model.make_pipeline().train(made_up_batches<cpu<0>>({{14, 3}, {5}}));
    std::vector<double> all;
    for (const parameter& each : model.parameters()) {
      for (const float value : each.gradient()) all.push_back(value);
    }
    return all;
  };
  const auto want = gradients(6, false);
  for (std::int64_t first = 0; first < 6; ++first) {
    for (const bool recompute : {false, true})
      CHECK(relative_error(gradients(first, recompute), want) < 1e-5);
  }
}

TEST_CASE("an absent key has transformers' default, and null switches it off") {
  const std::vector<std::string> keys{"sliding_window", "attn_logit_softcapping",
                                      "final_logit_softcapping", "head_dim"};
  const decoder_weights<gemma2> absent(changed("gemma2", "{}", keys), 1);
  const gemma2::config& c = absent.config();
  CHECK((c.score_softcap == 50 && c.logit_softcap == 30 && c.head_size == 256 && c.tied));
  CHECK((c.window_of(0) == 4096 && !c.window_of(1)));
  const decoder_weights<gemma2> off(changed("gemma2", R"({"final_logit_softcapping": null})"), 1);
  CHECK(off.config().logit_softcap == 0);
  const auto window = [](const json& config, int block) {
    return any_weights(config, 1).config().window_of(block);
  };
  CHECK(window(changed("mistral", "{}", keys), 2) == 4096);
  CHECK_FALSE(window(changed("mistral", R"({"sliding_window": null})"), 2));
  CHECK_FALSE(window(changed("phi3", "{}", keys), 0));
  CHECK_FALSE(window(changed("qwen2-yarn", R"({"use_sliding_window": true})"), 0));
  CHECK(window(changed("qwen2-yarn", R"({"use_sliding_window": true})"), 1) == 8);
}

TEST_CASE("what a family does not implement is refused by name") {
  const auto refused = [](const char* name, const char* changes,
                          const std::vector<std::string>& words) {
    check_mentions(message_of<file_error>([&] { any_weights(changed(name, changes), 1); }), words);
  };
  refused("phi3", R"({"model_type": "falcon"})",
          {"falcon", "llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3"});
  refused("gemma3", R"({"vision_config": {}})", {"vision_config", "gemma3_text", "text model"});
  refused("ministral3", R"({"text_config": {"model_type": "mistral4"}})", {"mistral4"});
  refused("gemma3-wrapped", R"({"architectures": ["Gemma3ForSequenceClassification"]})",
          {"SequenceClassification"});
  const auto in_gemma4 = [&](const std::string& changes, const std::vector<std::string>& words) {
    refused("gemma4", (R"({"text_config": {)" + changes + "}}").c_str(), words);
  };
  in_gemma4(R"("use_bidirectional_attention": "all")", {"use_bidirectional_attention"});
  in_gemma4(R"("num_kv_shared_layers": 27)", {"num_kv_shared_layers", "without keys"});
  in_gemma4(R"("num_kv_shared_layers": 31)", {"num_kv_shared_layers"});
  in_gemma4(R"("global_head_dim": 33)", {"global_head_dim", "even"});
  in_gemma4(R"("per_layer_config": {"05": {"sliding_window": 3}})", {"sliding_window"});
  in_gemma4(R"("per_layer_config": {"05": {"head_dim": 64}})", {"per_layer_config"});
  in_gemma4(R"("vocab_size_per_layer_input": 9)", {"vocab_size_per_layer_input"});
  in_gemma4(R"("enable_moe_block": true)", {"num_experts is missing"});
  refused("phi3", R"({"rope_scaling": {"type": "longrope"}})", {"longrope"});
  refused("phi3", R"({"rope_scaling": {"type": "yarn", "short_factor": [1]}})", {"short_factor"});
  refused("phi3", R"({"partial_rotary_factor": 1.5})", {"partial_rotary_factor"});
  refused("phi4-mini", R"({"partial_rotary_factor": 0.5})", {"short_factor", "4 positive"});
  refused("smollm3", R"({"no_rope_layers": [1]})", {"no_rope_layers"});
  refused("granite", R"({"logits_scaling": 0})", {"logits_scaling"});
  refused("phi3", R"({"resid_pdrop": 0.1})", {"resid_pdrop"});
  refused("gemma2", R"({"hidden_activation": "gelu"})", {"hidden_activation", "gelu"});
  refused("gemma3", R"({"use_bidirectional_attention": true})", {"use_bidirectional_attention"});
  refused("mistral", R"({"layer_types": ["a", "b", "chunked_attention"]})", {"chunked_attention"});
  refused("mistral", R"({"sliding_window": 0})", {"sliding_window is 0"});
  refused("gemma2", R"({"num_hidden_layers": 5000})", {"num_hidden_layers", "4096"});
}

TEST_CASE("LongRoPE's factors are chosen for each sequence, whatever it is packed with") {
  const auto scores = [](const char* changes, const std::vector<std::int64_t>& lengths) {
    const host_model model({changed("phi4-mini", changes), 1});
    const auto scorer =
        model.make_pipeline([](const auto& hidden, const auto& head, const auto& batch) {
          return token_log_probs(hidden, head, batch.targets);
        });
    return to_vector(scorer.forward(made_up_batches<cpu<0>>({lengths}))[0]);
  };
  const auto with = [&](int original) {
    json scaling = changed("phi4-mini", "{}")["rope_scaling"];
    scaling["attention_factor"] = 1.5;
    const json changes{{"original_max_position_embeddings", original}, {"rope_scaling", scaling}};
    return scores(changes.dump().c_str(), {8, 9, 8});
  };
  const auto all_short = with(9), all_long = with(7);
  auto mixed = all_short;
  std::copy_n(all_long.begin() + 8, 9, mixed.begin() + 8);
  CHECK(with(8) == mixed);
  CHECK((mixed != all_short && mixed != all_long));
}

TEST_CASE("the default targets are the family's, and are saved so that peft finds them") {
  const any_weights weights = checkpoint(folder_of("phi3"));
  const std::vector<std::string> own{"qkv_proj", "o_proj", "gate_up_proj", "down_proj"};
  CHECK(weights.lora_targets() == own);
  const host_model model(weights, {.lora = lora_options{}});
  CHECK(model.parameters().size() == 24);
  const scratch_folder folder;
  save_adapter(folder.path(), model.parameters(), {}, "base");
  const peft_adapter saved(folder.path());
  CHECK(host_model(weights, {.adapter = &saved}).parameters().size() == 24);
  check_usage_error([&] { host_model(weights, {.lora = lora_options{.targets = {"q_proj"}}}); },
                    {"q_proj", "qkv_proj, o_proj, gate_up_proj and down_proj"});
}

TEST_CASE("an objective's head caps the logits before it applies a temperature") {
  const host_model model(checkpoint(folder_of("gemma2")));
  const auto batches = made_up_batches<cpu<0>>({{20}});
  const auto result = [&](auto objective) {
    return values_of(model.make_pipeline(objective).forward(batches)[0]);
  };
  const auto got = result([](const auto& hidden, const auto& head, const auto& batch) {
    return token_log_probs(hidden, head, batch.targets, {.logit_scale = 2});
  });
  const auto want = result([](const auto& hidden, const auto& head, const auto& batch) {
    const auto logits = 3 * tanh(matmul_transposed(hidden, head.matrix) / 3);
    return -cross_entropy(logits * 2, batch.targets, {.reduction = reduction::none});
  });
  CHECK(largest_error(got, want) < 1e-5);
  const auto own = result([](const auto& hidden, const auto& head, const auto& batch) {
    return next_token_loss{}(hidden, head, batch);
  });
  CHECK(own == result(next_token_loss{}));
}

TEST_CASE("a decoder starts from given embeddings and positions") {
  using batch = token_batch<cpu<0>>;
  const host_model model(checkpoint(folder_of("gemma3")));
  auto batches = made_up_batches<cpu<0>>({{20, 5}});
  const double usual = to_scalar(model.make_pipeline().forward(batches)[0]);

  const auto soft_prompt = trainable(zeros<float, cpu<0>>({model.config().hidden}));
  const auto embeddings = pipeline<batch>().then(
      [&](const batch& tokens) { return model.embed(tokens.ids) + soft_prompt; });
  const auto steps = model.make_pipeline_from(embeddings);

  CHECK(to_scalar(steps.train(batches)) == doctest::Approx(usual).epsilon(1e-6));
  CHECK(to_scalar(sum(abs(soft_prompt.grad()))) > 0.01);
  batches[0].positions = batches[0].positions + 7;  // RoPE sees only distances
  CHECK(to_scalar(steps.forward(batches)[0]) == doctest::Approx(usual).epsilon(1e-5));
  batches[0].positions = batches[0].positions * 3;
  CHECK(std::abs(to_scalar(steps.forward(batches)[0]) - usual) > 1e-3);
}

TEST_CASE("a loader of one's own gives the block that the decoder has") {
  const decoder_weights<gemma2> weights = checkpoint(folder_of("gemma2"));
  const decoder_options options{.blocks = {1, 3}, .lora = lora_options{}};
  layer_loader<float, cpu<0>> load(weights, options, "model.layers.0.");
  const auto block = gemma2::make_block(weights.config(), load, 0);
  const auto stage =
      decoder<gemma2, float, cpu<0>, cpu<1>>(weights, options).stages()[boost::hana::size_c<0>];
  CHECK(load.parameters().size() == stage.parameters().size());
  const auto batch = made_up_batches<cpu<0>>({{20}})[0];
  const auto x = random_normal<float, cpu<0>>({20, weights.config().hidden}, 1);
  const auto table =
      rotary_table(batch.positions, from_vector<float, cpu<0>>(weights.config().rope.frequencies));
  CHECK(to_vector(block(x, {table, {}, batch.lengths})) == to_vector(stage(x, batch)));
  check_usage_error([&] { load.norm("input_layernorm", 3); },
                    {"input_layernorm.weight", "[56]", "[3]"});
}

namespace {

/// Llama's block after an operation that checks indices, and before one that reads its result.
struct with_ending : llama_family {
  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    return [index, inner = llama_family::make_block(c, load, index)](
               const tensor<T, D>& x, const sequence_context<D>& context) -> tensor<T, D> {
      const auto y = inner(embed(x, arange<std::int64_t, D>(x.shape()[0])), context);
      if (index % 2 == 0) return tanh(y);
      // The same memory comes back, and yet the gradient depends on it.
      return custom_op([](const auto& given) { return given; },
                       [](const auto& gradient, const auto& given) { return gradient * given; }, y);
    };
  }
};

}  // namespace

TEST_CASE("a recomputed block keeps its final GEMM if anything reads it") {
  const decoder_weights<with_ending> weights(llama_json(1, {{"num_hidden_layers", 2}}), 1);
  const auto gradient = [&](bool recompute) {
    const decoder<with_ending, float, cpu<0>> model(weights,
                                                    {.full = true, .recompute = recompute});
    model.make_pipeline().train(made_up_batches<cpu<0>>({{9}}));
    return doubles(model.parameters()[0].gradient());
  };
  CHECK(relative_error(gradient(true), gradient(false)) < 1e-5);
  check_estimate<float, cpu<0>>("own block", weights, {.full = true, .recompute = true}, {{90}},
                                1.3);
}
