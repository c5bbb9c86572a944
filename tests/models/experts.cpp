// Qwen3-MoE: its auxiliary loss, its plans, its adapters and its files.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>

#include <parallel/llama_run.hpp>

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
                                           {load.linear("mlp.gate", 64, 12, {.plain = true}),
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
    const decoder_options options{
        .lora = lora_options{.rank = 2, .targets = targets, .rank_stabilized = true}};
    const moe_model model(weights, options);
    const llama_run<cpu<0>> run{model.make_pipeline(), model.parameters()};
    adamw optimizer(run.parameters, {.learning_rate = 0.01});
    run.step(optimizer, {{40, 9}});
    const double trained = to_scalar(run.pipeline.forward(made_up_batches<cpu<0>>({{40, 9}}))[0]);
    CHECK(trained < loss_with(weights) - 0.01);

    const scratch_folder saved, merged;
    save_adapter(saved.path(), run.parameters, weights, options, "base");
    CHECK(safetensors_file(saved.path() / "adapter_model.safetensors")
              .shape_of("base_model.model.model.layers.2.mlp.experts.lora_A.weight") == outermost);
    const peft_adapter adapter(saved.path());
    CHECK(loss_with(weights, {.adapter = &adapter}) == trained);
    merge_adapter(merged.path(), weights, adapter, dtype::f32);
    CHECK(std::abs(loss_with(checkpoint(merged.path())) - trained) < 1e-5);
  }
  check_usage_error([&] { loss_with(weights, {.lora = lora_options{.dropout = 0.1}}); },
                    {"experts", "drop out"});
  check_usage_error([&] { loss_with(weights, {.lora = lora_options{.targets = {"up_proj"}}}); },
                    {"both or neither"});
  const lora_options uneven{.targets = {"0.mlp.experts.gate_up_proj", "2.mlp.experts.gate_proj",
                                        "2.mlp.experts.up_proj"}};
  check_usage_error([&] { loss_with(weights, {.lora = uneven}); }, {"one rank"});
  check_usage_error([&] { loss_with(weights, {.lora = lora_options{.targets = {"gate"}}}); },
                    {"'gate'"});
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
