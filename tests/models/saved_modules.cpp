// Adapters that train or bring the embedding and the head, and merging. tests/reference holds the
// same against peft.
#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <parallel/llama_run.hpp>

using namespace berth;
using namespace testing;

namespace {

using model = decoder<llama_family, float, cpu<0>, cpu<1>>;
using names = std::vector<std::string>;

double loss_of(const model& trained) {
  return to_scalar(trained.make_pipeline().forward(made_up_batches<cpu<0>>({{30, 9}}))[0]);
}

names whole_weights_of(const model& trained) {
  names found;
  for (const parameter& each : trained.parameters()) {
    if (each.name().ends_with(".weight")) found.push_back(each.name());
  }
  return found;
}

/// The adapter of the fixture `llama-bf16`, with further tensors.
struct extended_adapter : scratch_folder {
  explicit extended_adapter(const std::map<std::string, shape>& more) {
    const auto from = fixtures() / "train/llama-bf16/adapter";
    copy_file(from / "adapter_config.json", path() / "adapter_config.json");
    const safetensors_file file(from / "adapter_model.safetensors");
    safetensors_writer writer;
    for (const std::string& name : file.names()) writer.add(name, file.load<float, cpu<0>>(name));
    for (const auto& [name, extents] : more)
      writer.add("base_model.model." + name, random_normal<float, cpu<0>>(extents, name.size()));
    writer.save(path() / "adapter_model.safetensors");
  }
};

}  // namespace

TEST_CASE("a trained embedding and head are planned, saved, read again and merged") {
  const std::string table = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  const std::vector<std::tuple<const char*, names, bool, names>> cases{
      {"llama-bf16", {"embed_tokens", "lm_head"}, false, {table, head}},
      {"llama-bf16", {"embed_tokens"}, true, {table}},
      {"nf4-double", {"lm_head"}, false, {head}},
      {"llama-tied", {"embed_tokens", "lm_head"}, false, {table, head}},
      {"llama-tied", {"embed_tokens"}, false, {table}},
      {"llama-tied", {"lm_head"}, true, {table}},
      {"qwen2", {}, false, {}}};
  for (const auto& [name, modules, tying, whole] : cases) {
    INFO(std::string(name), ", ", modules.size(), " modules, tying ", tying);
    const decoder_weights<llama_family> weights = checkpoint(fixtures() / "models" / name);
    const decoder_options options{
        .lora = lora_options{.rank = 2, .modules_to_save = modules, .ensure_weight_tying = tying}};
    check_estimate<float, cpu<0>, cpu<1>>(name, weights, options, {{40, 24}, {64}}, 1.3);
    const model trained(weights, options);
    CHECK(whole_weights_of(trained) == whole);
    const double before = loss_of(trained);
    adamw optimizer(trained.parameters(), {.learning_rate = 0.01});
    llama_run<cpu<0>>{trained.make_pipeline(), trained.parameters()}.step(optimizer, {{30, 9}});
    const double after = loss_of(trained);
    CHECK(after < before - 0.1);
    if (!modules.empty()) {
      const without_adapters off;
      check_usage_error([&] { loss_of(trained); }, {"without_adapters", "modules_to_save"});
    }

    const scratch_folder folder, merged;
    save_adapter(folder.path(), trained.parameters(), weights, options, "base");
    const peft_adapter saved(folder.path());
    const model again(weights, {.adapter = &saved});
    CHECK(whole_weights_of(again) == whole);
    CHECK(loss_of(again) == after);
    merge_adapter(merged.path(), weights, saved, dtype::f32);
    CHECK(std::abs(loss_of(model(checkpoint(merged.path()))) - after) < 1e-5);
  }
}

TEST_CASE("an adapter's frozen embedding and head may be larger, and are saved along with it") {
  const decoder_weights<llama_family> weights = checkpoint(fixtures() / "models/llama-bf16");
  const shape larger{weights.config().vocabulary + 3, weights.config().hidden};
  const extended_adapter folder(
      {{"model.embed_tokens.weight", larger}, {"lm_head.weight", larger}});
  const peft_adapter start(folder.path());
  CHECK(weights.vocabulary(&start) == larger[0]);
  const model resized(weights, {.adapter = &start});
  CHECK(whole_weights_of(resized).empty());
  const auto new_token = resized.embed(full<std::int64_t, cpu<0>>({1}, larger[0] - 1));
  const auto stored = start.load_saved<float, cpu<0>>("model.embed_tokens.weight");
  CHECK(to_vector(new_token) == to_vector(slice(stored, 0, -1, larger[0])));

  const scratch_folder out, merged;
  save_adapter(out.path(), resized.parameters(), weights, {.adapter = &start}, "base");
  const peft_adapter saved(out.path());
  CHECK(loss_of(model(weights, {.adapter = &saved})) == loss_of(resized));
  merge_adapter(merged.path(), weights, saved);
  CHECK(decoder_weights<llama_family>(checkpoint(merged.path())).config().vocabulary == larger[0]);
}

TEST_CASE("a whole weight that berth cannot use is refused by name") {
  const decoder_weights<llama_family> weights = checkpoint(fixtures() / "models/llama-bf16");
  const auto refused = [&](const std::map<std::string, shape>& more, const names& words) {
    const peft_adapter adapter(extended_adapter(more).path());
    check_usage_error([&] { model(weights, {.adapter = &adapter}); }, words);
  };
  refused({{"model.norm.weight", {64}}}, {"model.norm.weight", "embed_tokens and lm_head"});
  refused({{"lm_head.weight", {999, 64}}}, {"999", "both"});
  refused({{"lm_head.weight", {999, 8}}}, {"lm_head.weight", "[999, 8]"});
  check_usage_error([&] { model(weights, {.lora = lora_options{.modules_to_save = {"norm"}}}); },
                    {"modules_to_save", "norm"});
  const peft_adapter plain(fixtures() / "train/llama-bf16/adapter");
  const scratch_folder copy;
  std::filesystem::copy(fixtures() / "models/llama-bf16", copy.path());
  check_usage_error(
      [&] {
        merge_adapter(copy.path(), decoder_weights<llama_family>(checkpoint(copy.path())), plain);
      },
      {"own folder"});
}
