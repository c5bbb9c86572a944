#include <berth/io/adapter.hpp>
#include <berth/tensor/host.hpp>

#include <nlohmann/json.hpp>

#include "io/forge.hpp"

using namespace berth;
using namespace testing;

namespace {

using names = std::vector<std::string>;

/// An adapter of rank 1 on the module "m", with these further settings and one-element tensors.
peft_adapter adapter_with(const std::string& settings, std::map<std::string, float> tensors = {}) {
  const scratch_folder folder;
  auto config = nlohmann::json::parse(R"({"peft_type":"LORA","target_modules":["m"]})");
  config.update(nlohmann::json::parse("{" + settings + "}"));
  write_file(folder.path() / "adapter_config.json", config.dump());
  tensors.insert({{"m.lora_A.weight", 1}, {"m.lora_B.weight", 2}});
  forged_file file;
  for (const auto& [name, value] : tensors)
    file["base_model.model." + name] = {"F32", {1, 1}, bytes_of<float>({value})};
  write_file(folder.path() / "adapter_model.safetensors", file_of(file));
  return peft_adapter(folder.path());
}

}  // namespace

TEST_CASE("an adapter's absent settings have PEFT's defaults, and idle ones are passed over") {
  const lora_options plain = adapter_with("").options();
  CHECK((plain.rank == 8 && plain.alpha == 8 && plain.dropout == 0 && !plain.rank_stabilized));
  CHECK(adapter_with(R"("use_rslora":1)").options().rank_stabilized);
  CHECK(adapter_with(R"("unsloth_fixed":true,"later":null,"revision":"a")").unknown_keys() ==
        names{"unsloth_fixed"});
  for (const char* idle :
       {R"("fan_in_fan_out":true)", R"("loftq_config":{"loftq_bits":4})",
        R"("init_lora_weights":"nora")", R"("r":4,"rank_pattern":{"m":4})",
        R"("modules_to_save":["classifier","score"])", R"("runtime_config":{"a":1})"}) {
    const peft_adapter adapter = adapter_with(idle);
    CHECK((adapter.unknown_keys().empty() && adapter.options().modules_to_save.empty()));
  }
}

TEST_CASE("an adapter's setting that would change the result is refused by name") {
  for (const std::string setting :
       {R"("velora_config":{})", R"("trainable_token_indices":[0])", R"("use_rslora":"false")",
        R"("alora_invocation_tokens":[1])", R"("layer_replication":[[0,1]])", R"("r":null)",
        R"("target_parameters":["w"])", R"("init_lora_weights":"mica")", R"("target_modules":[1])",
        R"("modules_to_save":"lm_head")", R"("modules_to_save":["embed_tokens"])"}) {
    check_mentions(message_of<file_error>([&] { adapter_with(setting); }),
                   {"adapter_config.json", setting.substr(1, setting.find("\":") - 1)});
  }
  for (const char* key : {"e.lora_embedding_A", "m.lora_B.bias", "m.lora_magnitude_vector"})
    check_mentions(message_of<file_error>([&] { adapter_with("", {{key, 0}}); }), {key});
}

TEST_CASE("a pattern gives its rank to the modules whose last parts it matches, as in Python") {
  const auto matches = [](const std::string& pattern) {
    return detail::options_of({.rank_pattern = {{pattern, 3}}}, "model.layers.12.mlp.up_proj")
               .rank == 3;
  };
  for (const char* pattern : {"up_proj", "mlp.up_proj", R"(.*\.up_proj)", "gate_proj|up_proj",
                              R"(^model\.layers\.\d+\.\w+\.up_proj$)", "1[0-2].*"})
    CHECK(matches(pattern));
  for (const char* pattern : {"p_proj", "mlp", "^up_proj", R"(2\.mlp.*)"}) CHECK(!matches(pattern));
  for (const char* pattern : {"(?:up)_proj", "(", R"(\bup)", "a{2}", "\\"})
    check_usage_error([&] { matches(pattern); }, {"pattern"});
}

TEST_CASE("an adapter gives the weights that it stores whole under the model's names") {
  const peft_adapter adapter = adapter_with(R"("modules_to_save":["lm_head"])",
                                            {{"lm_head.weight", 3},
                                             {"lm_head.original_module.weight", 4},
                                             {"lm_head.modules_to_save.weight", 3},
                                             {"model.embed_tokens.base_layer.weight", 5}});
  CHECK(adapter.modules() == names{"m"});
  CHECK(adapter.saved_weights() == names{"lm_head.weight", "model.embed_tokens.weight"});
  CHECK(adapter.shape_of("lm_head.weight") == shape{1, 1});
  CHECK(to_vector(adapter.load_saved<float, cpu<0>>("lm_head.weight"))[0] == 3);
  CHECK(to_vector(adapter.load_saved<float, cpu<0>>("model.embed_tokens.weight"))[0] == 5);
  check_mentions(message_of<file_error>([&] { adapter.shape_of("m.weight"); }), {"m.weight"});

  lora_options options = adapter.options();
  options.ensure_weight_tying = true;
  const auto written = nlohmann::json::parse(detail::lora_config_text(options, {}, {"base"}));
  CHECK(written["modules_to_save"].get<names>() == names{"lm_head"});
  CHECK(written["ensure_weight_tying"] == true);
}
