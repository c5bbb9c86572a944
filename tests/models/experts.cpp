// Qwen3-MoE: its auxiliary loss, its plans, its adapters and its files.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>

#include <parallel/llama_run.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using nlohmann::json;

namespace {

using moe_weights = decoder_weights<any_family>;
using moe_model = decoder<any_family, float, cpu<0>, cpu<1>>;

std::filesystem::path moe_folder() { return fixtures() / "models/qwen3-moe"; }

json moe_config(const char* changes = "{}") {
  json config = json::parse(std::ifstream(moe_folder() / "config.json"));
  config.merge_patch(json::parse(changes));
  return config;
}

double loss_with(const moe_weights& weights, const decoder_options& options = {}) {
  return to_scalar(
      moe_model(weights, options).make_pipeline().forward(made_up_batches<cpu<0>>({{40, 9}}))[0]);
}

/// Trains an adapter, saves it, and reads and merges it. `outermost` is the shape of one stored A.
void check_saved_adapter(const moe_weights& weights, const lora_options& lora,
                         const shape& outermost, int layer = 2) {
  const decoder_options options{.lora = lora};
  const moe_model model(weights, options);
  const llama_run<cpu<0>> run{model.make_pipeline(), model.parameters()};
  adamw optimizer(run.parameters, {.learning_rate = 0.01});
  run.step(optimizer, {{40, 9}});
  const double trained = to_scalar(run.pipeline.forward(made_up_batches<cpu<0>>({{40, 9}}))[0]);
  CHECK(trained < loss_with(weights) - 0.01);

  const scratch_folder saved, merged;
  save_adapter(saved.path(), run.parameters, weights, options, "base");
  CHECK(safetensors_file(saved.path() / "adapter_model.safetensors")
            .shape_of(detail::text("base_model.model.model.layers.", layer,
                                   ".mlp.experts.lora_A.weight")) == outermost);
  const peft_adapter adapter(saved.path());
  CHECK(loss_with(weights, {.adapter = &adapter}) == trained);
  merge_adapter(merged.path(), weights, adapter, dtype::f32);
  CHECK(std::abs(loss_with(checkpoint(merged.path())) - trained) < 1e-5);
}

}  // namespace

DEVICE_TEST("Qwen3-MoE's first step has the losses and the gradient norm of transformers") {
  for (const char* name : {"qwen3-moe", "qwen3-moe-fp8", "qwen3-moe-full"}) {
    INFO(std::string(name));
    const auto folder = fixtures() / "train" / name;
    const json expected = json::parse(std::ifstream(folder / "expected.json"));
    std::optional<peft_adapter> adapter;
    if (!expected["adapter"].is_null()) adapter.emplace(folder / "adapter");
    const decoder<any_family, float, D, Other> model(
        checkpoint(fixtures() / expected["model"].get<std::string>()),
        {.adapter = adapter ? &*adapter : nullptr, .full = !adapter, .recompute = !adapter});
    const token_dataset data(folder / "data.jsonl");
    std::vector<token_row> rows(8);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = data[i];
    const router_watch routers;
    const auto loss = model.make_pipeline().train({pack_rows<D>(rows)});
    CHECK(std::abs(to_scalar(loss) - expected["steps"][0]["loss"].get<double>()) < 1e-5);
    CHECK(to_scalar(clip_grad_norm<D>(model.parameters(), 1)) ==
          doctest::Approx(expected["steps"][0]["grad_norm"].get<double>()).epsilon(1e-5));
    const router_report seen = routers.report();
    CHECK(std::abs(seen.pooled_loss - expected["router"]["aux_loss"].get<double>()) < 1e-5);
    CHECK(std::ranges::count(seen.tokens.at(0), 0) + std::ranges::count(seen.tokens.at(1), 0) ==
          expected["router"]["idle_experts"][0].get<int>());
  }
}

TEST_CASE("a watch's gradient is that of balance_loss, scaled, however a block is run") {
  using D = cpu<0>;
  const moe_weights weights = checkpoint(moe_folder());
  const auto gradient = [&](const auto& run) {
    layer_loader<float, D> load(weights, {.full = true}, "model.layers.0.");
    const experts_sublayer<float, D> layer{load.norm("post_attention_layernorm", 64),
                                           {load.linear("mlp.gate", 64, 12, {.router = true}),
                                            load.experts("mlp.experts", {12, 2, 64, 32}), 2, true}};
    backward(run(layer, random_normal<float, D>({9, 64}, 1)));
    return doubles(load.parameters()[1].gradient());
  };
  double loss = 0;
  const auto want = gradient([&](const auto& layer, const auto& x) {
    const auto found = layer.mixture(layer.norm(x), {4, 5});
    loss = to_scalar(found.balance_loss);
    return mean(found.output) + 0.5 * 9 * 4 * found.balance_loss;
  });
  const sequence_context<D> context{
      .rotary = {}, .dropout_keys = {}, .lengths = {4, 5}, .loss_scale = full<float, D>({}, 4)};
  for (const bool again : {false, true}) {
    const auto got = gradient([&](const auto& layer, const auto& x) {
      const router_watch routers(0.5F);
      const auto block = [=](const tensor<float, D>& in) { return layer(in, context); };
      const auto y = again ? recompute(block, x) : block(x);
      CHECK(routers.report().loss == doctest::Approx(loss));
      return mean(y);
    });
    CHECK(relative_error(got, want) < 1e-5);
  }
}

TEST_CASE("Qwen3-MoE's planned memory is never below its peak, and only active experts take time") {
  const moe_weights plain = checkpoint(moe_folder());
  const moe_weights packed = checkpoint(moe_folder(), {.quantize = quant_format::nf4});
  const row_lengths lengths{{80, 48}, {30, 30, 30, 30, 8}, {3}};
  for (const bool recompute : {false, true}) {
    check_estimate<float, cpu<0>, cpu<1>>("full", plain, {.full = true, .recompute = recompute},
                                          lengths, 1.3);
    check_estimate<bf16, cpu<0>, cpu<1>>("adapted", recompute ? plain : packed,
                                         {.lora = lora_options{.rank = 4}, .recompute = recompute},
                                         lengths, 1.3);
  }
  const auto cost = [](const char* changes) {
    return decoder_costs(moe_weights(moe_config(changes), 1), {.full = true}, {.tokens = 100})
        .blocks[0];
  };
  const part_cost few = cost("{}"), many = cost(R"({"num_experts": 24})");
  CHECK(many.weights - few.weights == 4 * 12 * (3 * 32 + 1) * 64);
  CHECK(many.time - few.time == 3 * 100 * 12 * 64);  // the router's
  CHECK(cost(R"({"num_experts_per_tok": 3})").time - few.time == 3 * 100 * 3 * 32 * 64);
}

TEST_CASE("adapters on experts are saved, read and merged with any choice of targets") {
  const moe_weights weights = checkpoint(moe_folder());
  const std::vector<std::pair<std::vector<std::string>, shape>> cases{
      {lora_options::all_projections(), {12 * 2, 32}},
      {{"experts.gate_proj", "experts.up_proj"}, {12 * 4, 64}},
      {{"gate_up_proj"}, {12 * 2, 64}},
      {{"experts.down_proj", "v_proj"}, {12 * 2, 32}}};
  for (const auto& [targets, outermost] : cases) {
    CAPTURE(targets[0]);
    check_saved_adapter(weights, {.rank = 2, .targets = targets, .rank_stabilized = true},
                        outermost);
  }
  check_saved_adapter(
      weights,
      {.rank = 2,
       .targets = {"gate", "q_proj", "down_proj"},
       .rank_pattern = {{"experts.down_proj", 1}, {R"([01]\.mlp\.gate\.weight)", 3}},
       .alpha_pattern = {{R"(layers\.\d+\..*(q|k)_proj)", 5}}},
      {12, 32});
  check_usage_error([&] { loss_with(weights, {.lora = lora_options{.dropout = 0.1}}); },
                    {"experts", "drop out"});
  check_usage_error([&] { loss_with(weights, {.lora = lora_options{.targets = {"up_proj"}}}); },
                    {"both or neither"});
  const lora_options uneven{.targets = {"0.mlp.experts.gate_up_proj", "2.mlp.experts.gate_proj",
                                        "2.mlp.experts.up_proj"}};
  check_usage_error([&] { loss_with(weights, {.lora = uneven}); }, {"one rank"});
  const lora_options dropping{.dropout = 0.1, .targets = {"gate"}};
  check_usage_error([&] { loss_with(weights, {.lora = dropping}); }, {"router", "drop out"});
}

TEST_CASE("experts in stacks are the same model, also quantized, and are saved as stacks") {
  const moe_weights separate = checkpoint(moe_folder());
  const scratch_folder folder, saved;
  safetensors_writer writer;
  for (const auto& [name, extents] : separate.tensor_shapes()) {
    if (name.ends_with(".experts.0.up_proj.weight")) {
      const std::string module = name.substr(0, name.rfind(".0.up"));
      const auto all = load_experts<float, cpu<0>>(*separate.source(), module, 12);
      writer.add(module + ".gate_up_proj", concatenate(all.gate.plain(), all.up.plain(), 1));
      writer.add(module + ".down_proj", all.down.plain());
    } else if (name.find(".experts.") == std::string::npos) {
      writer.add(name, separate.load<float, cpu<0>>(name));
    }
  }
  writer.save(folder.path() / "model.safetensors");
  copy_file(moe_folder() / "config.json", folder.path() / "config.json");
  const moe_weights stacks = checkpoint(folder.path());
  CHECK(loss_with(stacks) == doctest::Approx(loss_with(separate)).epsilon(1e-6));
  for (const quant_format format : {quant_format::nf4, quant_format::int8}) {
    const moe_weights packed = checkpoint(folder.path(), {.quantize = format});
    CHECK(loss_with(packed) ==
          doctest::Approx(loss_with(checkpoint(moe_folder(), {.quantize = format}))).epsilon(1e-6));
    const std::string name = "model.layers.0.mlp.experts.down_proj";
    CHECK(packed.load_weight<float, cpu<0>>(name).bytes() ==
          packed.bytes_on_device(name, dtype::f32));
  }
  check_saved_adapter(stacks, {.rank = 2}, {12 * 2, 32});
  save_checkpoint(saved.path(), moe_model(stacks, {.full = true}).parameters(), stacks);
  CHECK(checkpoint(saved.path()).names() == stacks.source()->names());
  CHECK(loss_with(checkpoint(saved.path())) == loss_with(stacks));
}

TEST_CASE("gpt-oss's experts stay quantized under adapters, which only their own names give them") {
  const auto plain = fixtures() / "models/gpt-oss-full";
  const moe_weights mxfp4 = checkpoint(fixtures() / "models/gpt-oss");
  const moe_weights nf4 = checkpoint(plain, {.quantize = quant_format::nf4});
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  const lora_options all{.rank = 2, .targets = {"gate_up_proj", "experts.down_proj", "router"}};
  for (const moe_weights& weights : {mxfp4, nf4}) {
    const auto packed = weights.load_weight<float, cpu<0>>(name).packed();
    CHECK(relative_error(values_of(transpose(dequantize<float>(packed))),
                         values_of(weights.load<float, cpu<0>>(name))) < 0.12);
    const shape down = weights.shape_of("model.layers.0.mlp.experts.down_proj");
    check_saved_adapter(weights, all, {down[0] * 2, down[1]}, 0);
    check_estimate<bf16, cpu<0>, cpu<1>>("adapted", weights, {.lora = all, .recompute = true},
                                         {{80, 48}, {3}}, 1.3);
  }
  CHECK(moe_model(mxfp4, {.lora = lora_options{}}).parameters().size() == 3 * 4 * 2);
  check_usage_error([&] { loss_with(mxfp4, {.lora = lora_options{.targets = {"down_proj"}}}); },
                    {"'down_proj'", "experts.down_proj"});
  const moe_weights random(mxfp4.config_json(), 1, quant_format::mxfp4);
  CHECK(random.bytes_on_device(name, dtype::f32) == mxfp4.bytes_on_device(name, dtype::f32));
  CHECK(std::isfinite(loss_with(random)));
}

TEST_CASE("an adapter with matrices for each expert adds each pair to its own matrix") {
  const moe_weights weights = checkpoint(moe_folder());
  const scratch_folder saved, merged;
  safetensors_writer writer;
  std::map<std::string, tensor<float, cpu<0>>> want;
  for (std::uint64_t seed = 0; const auto& [name, extents] : weights.tensor_shapes()) {
    if (name.find(".experts.") == std::string::npos) continue;
    const auto a = random_normal<float, cpu<0>>({2, extents[1]}, ++seed, 0, 0.1F);
    const auto b = random_normal<float, cpu<0>>({extents[0], 2}, ++seed, 0, 0.1F);
    const std::string key = "base_model.model." + name.substr(0, name.rfind('.'));
    writer.add(key + ".lora_A.weight", a);
    writer.add(key + ".lora_B.weight", b);
    want[name] = weights.load<float, cpu<0>>(name) + 3 * matmul(b, a);
  }
  writer.save(saved.path() / "adapter_model.safetensors");
  std::ofstream(saved.path() / "adapter_config.json")
      << R"({"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ".*experts.*"})";
  const peft_adapter adapter(saved.path());
  merge_adapter(merged.path(), weights, adapter, dtype::f32);
  const moe_weights result = checkpoint(merged.path());
  for (const auto& [name, values] : want)
    CHECK(relative_error(values_of(result.load<float, cpu<0>>(name)), values_of(values)) < 1e-6);
  CHECK(std::abs(loss_with(weights, {.adapter = &adapter}) - loss_with(result)) < 1e-5);
}

TEST_CASE("experts are saved one by one, and one that is missing or misshapen is refused by name") {
  const moe_weights weights = checkpoint(moe_folder());
  const scratch_folder folder;
  save_checkpoint(folder.path(), moe_model(weights, {.full = true}).parameters(), weights);
  CHECK(loss_with(checkpoint(folder.path())) == loss_with(weights));

  const std::string odd = "model.layers.2.mlp.experts.7.up_proj.weight";
  const auto some =
      load_experts<float, cpu<0>>(checkpoint(folder.path()), "model.layers.2.mlp.experts", 3, 6);
  CHECK(to_vector(slice(some.up.plain(), 0, 1, 2)) == to_vector(weights.load<float, cpu<0>>(odd)));
  for (const bool missing : {true, false}) {
    safetensors_writer writer;
    for (const auto& [name, extents] : weights.tensor_shapes()) {
      if (name != odd || !missing)
        writer.add(name, zeros<float, cpu<0>>(name == odd ? shape{31, 64} : extents));
    }
    writer.save(folder.path() / "model.safetensors");
    check_mentions(message_of<file_error>([&] { moe_weights{checkpoint(folder.path())}; }),
                   {odd, missing ? "missing" : "[31, 64]"});
  }
}

TEST_CASE("Qwen3-MoE's configuration says which blocks have experts") {
  const auto layers = [](const char* changes) {
    return moe_weights(moe_config(changes), 1).expert_layers();
  };
  CHECK(layers("{}") == 2);
  CHECK(layers(R"({"mlp_only_layers": null})") == 3);
  CHECK(layers(R"({"decoder_sparse_step": 3})") == 1);
  CHECK(layers(R"({"num_experts": 0})") == 0);
  CHECK(loss_with({moe_config(R"({"num_experts": null, "num_local_experts": 12})"), 1}) ==
        loss_with({moe_config(), 1}));
  CHECK(moe_weights(moe_config(), 1).config().router_loss == 0);
  CHECK(moe_weights(moe_config(R"({"output_router_logits": true})"), 1).config().router_loss ==
        0.001);
  for (const std::string bad : {R"({"num_experts_per_tok": 13})", R"({"mlp_only_layers": 1})",
                                R"({"num_local_experts": 6})", R"({"decoder_sparse_step": 0})"}) {
    check_mentions(message_of<file_error>([&] { layers(bad.c_str()); }),
                   {bad.substr(2, bad.find("\":") - 2)});
  }
}
