// What the keys of adapter_config.json mean to PEFT 0.22, and which of them berth implements.
#pragma once

#include <berth/io/detail/json.hpp>

#include <algorithm>
#include <optional>

namespace berth::detail {

inline bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

/// Whether one of the strings in `list` has that ending.
inline bool lists_ending(const nlohmann::json& list, std::string_view ending) {
  return std::any_of(list.begin(), list.end(),
                     [&](const auto& name) { return string_in(name).ends_with(ending); });
}

/// The key of the patterns with which PEFT doubles the rank and alpha of the experts' gate_up_proj.
inline constexpr const char* doubling_pattern = R"(.*\.gate_up_proj)";

inline bool doubles_experts(const nlohmann::json& config) {
  const auto doubles = [&](const char* pattern, const char* key) {
    const nlohmann::json& general = member(config, key);
    return general.is_number() &&
           member(member(config, pattern), doubling_pattern) == 2 * general.get<double>();
  };
  return lists_ending(member(config, "target_parameters"), "gate_up_proj") &&
         doubles("rank_pattern", "r") && doubles("alpha_pattern", "lora_alpha");
}

/// Whether berth computes what PEFT does with this setting. Nothing for a key that PEFT does not
/// know, and therefore ignores.
inline std::optional<bool> implements_lora_setting(const nlohmann::json& config,
                                                   std::string_view key,
                                                   const nlohmann::json& value) {
  const std::string_view word = string_in(value);
  if (key == "bias") return inactive(value) || word == "none";
  if (key == "task_type") return inactive(value) || word == "CAUSAL_LM";
  // PEFT reruns the other initializations on loading, and they change the base model or the
  // training.
  if (key == "init_lora_weights")
    return !value.is_string() || is_among(word, {"", "gaussian", "eva", "orthogonal", "nora"});
  if (key == "rank_pattern" || key == "alpha_pattern") {
    const nlohmann::json& general = member(config, key == "rank_pattern" ? "r" : "lora_alpha");
    const auto others =
        std::count_if(value.begin(), value.end(), [&](const auto& own) { return own != general; });
    return others == 0 || (others == 1 && doubles_experts(config));
  }
  if (key == "target_parameters") {
    return inactive(value) || std::all_of(value.begin(), value.end(), [](const auto& name) {
             const std::string_view own = string_in(name);
             return is_among(own, {"gate_up_proj", "down_proj"}) ||
                    own.ends_with("experts.gate_up_proj") || own.ends_with("experts.down_proj");
           });
  }
  if (is_among(key, {"use_dora", "use_qalora", "lora_bias", "trainable_token_indices",
                     "alora_invocation_tokens", "layer_replication"}))
    return inactive(value);
  // Even an empty object switches these on, with their defaults.
  if (is_among(key,
               {"velora_config", "monteclora_config", "use_bdlora", "arrow_config", "kasa_config"}))
    return !value.is_object() && inactive(value);
  const bool read = is_among(
      key, {"peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules",
            "exclude_modules", "layers_to_transform", "modules_to_save", "ensure_weight_tying"});
  // Metadata, and settings for initialization or for layers other than plain linear ones.
  const bool without_effect =
      is_among(key, {"peft_version", "base_model_name_or_path", "revision", "inference_mode",
                     "auto_mapping", "runtime_config", "layers_pattern", "fan_in_fan_out",
                     "megatron_config", "megatron_core", "qalora_group_size", "loftq_config",
                     "eva_config", "corda_config", "astra_config", "lora_ga_config"});
  if (read || without_effect) return true;
  return std::nullopt;
}

/// Throws for a setting that berth does not implement. Returns the unknown keys that are set.
inline std::vector<std::string> check_lora_config(const nlohmann::json& config,
                                                  const std::filesystem::path& path) {
  require_of(path, string_in(member(config, "peft_type")) == "LORA", "peft_type is ",
             printable(member(config, "peft_type").dump()), "; berth reads LORA");
  std::vector<std::string> unknown;
  for (const auto& [key, value] : config.get_ref<const nlohmann::json::object_t&>()) {
    const auto implemented = implements_lora_setting(config, key, value);
    require_of(path, implemented.value_or(true), printable(key), " is ", printable(value.dump()),
               ", which berth does not implement");
    if (!implemented && !inactive(value)) unknown.push_back(printable(key));
  }
  return unknown;
}

/// Reads the values of single settings. Absent and null ones get the default.
struct lora_settings {
  const nlohmann::json& config;
  const std::filesystem::path& path;

  const nlohmann::json& checked(const char* key, bool valid, const char* expected) const {
    const nlohmann::json& value = member(config, key);
    require_of(path, valid || value.is_null(), key, " is ", printable(value.dump()), ", not ",
               expected);
    return value;
  }

  double number(const char* key, double otherwise) const {
    const nlohmann::json& value = checked(key, member(config, key).is_number(), "a number");
    return value.is_null() ? otherwise : value.get<double>();
  }

  bool flag(const char* key) const {
    const nlohmann::json& value = member(config, key);
    return !inactive(checked(key, value.is_boolean() || value.is_number(), "true or false"));
  }

  std::vector<std::string> names(const char* key) const {
    const nlohmann::json& list = member(config, key);
    const auto is_name = [](const nlohmann::json& item) { return item.is_string(); };
    checked(key, list.is_array() && std::all_of(list.begin(), list.end(), is_name),
            "a list of names");
    std::vector<std::string> out;
    for (const nlohmann::json& item : list) out.emplace_back(string_in(item));
    return out;
  }
};

}  // namespace berth::detail
