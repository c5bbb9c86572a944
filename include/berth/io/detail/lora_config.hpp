// What the keys of adapter_config.json mean to PEFT 0.22, and which of them berth implements.
#pragma once

#include <berth/io/detail/json.hpp>

#include <regex.h>

#include <algorithm>
#include <map>
#include <optional>

namespace berth::detail {

BERTH_LAZY inline bool is_among(std::string_view word,
                                std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

/// Whether a key of `rank_pattern` or `alpha_pattern` matches the last parts of `module`. Nothing
/// for an expression that Python and POSIX may read differently.
BERTH_LAZY inline std::optional<bool> pattern_matches(const std::string& pattern,
                                                      const std::string& module) {
  if (pattern.find_first_of(R"(\^$*+?()[]{}|)") == std::string::npos)
    return ("." + module).ends_with("." + pattern);
  std::string posix;
  bool in_brackets = false;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const char letter = pattern[i];
    if (letter == '{' || (letter == '\\' && in_brackets)) return std::nullopt;
    in_brackets = letter == '[' || (in_brackets && letter != ']');
    if (letter != '\\') {
      posix += letter;
    } else if (const char next = pattern[++i]; next == '.' || next == 'd' || next == 'w') {
      posix += next == '.' ? R"(\.)" : (next == 'd' ? "[0-9]" : "[[:alnum:]_]");
    } else {
      return std::nullopt;
    }
  }
  // regcomp copies what a + repeats, so nested ones would take exponential memory.
  regex_t compiled;
  if (pattern.size() > 256 || std::ranges::count(pattern, '+') > 8 ||
      regcomp(&compiled, (R"(^(.*\.)?()" + posix + ")$").c_str(), REG_EXTENDED | REG_NOSUB) != 0)
    return std::nullopt;
  const bool found = regexec(&compiled, module.c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return found;
}

template <class Value>
std::optional<Value> first_match(const std::map<std::string, Value>& patterns,
                                 const std::string& module) {
  for (const auto& [pattern, value] : patterns) {
    const std::optional<bool> matches = pattern_matches(pattern, module);
    require(matches.has_value(), "lora_options: berth cannot read the pattern '",
            printable(pattern), "'");
    if (matches == true) return value;
  }
  return std::nullopt;
}

/// Whether berth computes what PEFT does with this setting. Nothing for a key that PEFT does not
/// know, and therefore ignores.
BERTH_LAZY inline std::optional<bool> implements_lora_setting(std::string_view key,
                                                              const nlohmann::json& value) {
  const std::string_view word = string_in(value);
  if (key == "bias") return inactive(value) || word == "none";
  if (key == "task_type") return inactive(value) || word == "CAUSAL_LM";
  // PEFT reruns the other initializations on loading, and they change the base model or the
  // training.
  if (key == "init_lora_weights")
    return !value.is_string() || is_among(word, {"", "gaussian", "eva", "orthogonal", "nora"});
  if (key == "rank_pattern" || key == "alpha_pattern") {
    if (!value.is_object()) return value.is_null();
    for (const auto& [pattern, own] : value.get_ref<const nlohmann::json::object_t&>()) {
      const bool fits =
          key == "rank_pattern" ? count_in(own) >= 1 && count_in(own) < (1 << 24) : own.is_number();
      if (!fits || !pattern_matches(pattern, "").has_value()) return false;
    }
    return true;
  }
  if (key == "target_parameters") {
    return inactive(value) || std::all_of(value.begin(), value.end(), [](const auto& name) {
             const std::string_view own = string_in(name);
             return is_among(own, {"gate_up_proj", "down_proj"}) || own.ends_with(".weight") ||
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
BERTH_LAZY inline std::vector<std::string> check_lora_config(const nlohmann::json& config,
                                                             const std::filesystem::path& path) {
  require_of(path, string_in(member(config, "peft_type")) == "LORA", "peft_type is ",
             printable(member(config, "peft_type").dump()), "; berth reads LORA");
  std::vector<std::string> unknown;
  for (const auto& [key, value] : config.get_ref<const nlohmann::json::object_t&>()) {
    const auto implemented = implements_lora_setting(key, value);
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

  BERTH_LAZY const nlohmann::json& checked(const char* key, bool valid,
                                           const char* expected) const {
    const nlohmann::json& value = member(config, key);
    require_of(path, valid || value.is_null(), key, " is ", printable(value.dump()), ", not ",
               expected);
    return value;
  }

  BERTH_LAZY double number(const char* key, double otherwise) const {
    const nlohmann::json& value = checked(key, member(config, key).is_number(), "a number");
    return value.is_null() ? otherwise : value.get<double>();
  }

  BERTH_LAZY bool flag(const char* key) const {
    const nlohmann::json& value = member(config, key);
    return !inactive(checked(key, value.is_boolean() || value.is_number(), "true or false"));
  }

  /// `check_lora_config` has checked them.
  template <class Value>
  std::map<std::string, Value> patterns(const char* key) const {
    const nlohmann::json& all = member(config, key);
    return all.is_null() ? std::map<std::string, Value>{} : all.get<std::map<std::string, Value>>();
  }

  BERTH_LAZY std::vector<std::string> names(const char* key) const {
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
