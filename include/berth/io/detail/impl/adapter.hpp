// Reading and checking PEFT's files, and writing its configuration.
#pragma once

#include <berth/io/adapter.hpp>
#include <berth/io/detail/json.hpp>

#include <set>

namespace berth {

BERTH_OUT_OF_LINE std::vector<std::string> lora_options::all_projections() {
  return {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};
}

BERTH_OUT_OF_LINE bool lora_options::matches(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

BERTH_OUT_OF_LINE bool lora_options::covers(const std::string& module) const {
  return std::any_of(targets.begin(), targets.end(),
                     [&](const std::string& target) { return matches(target, module); });
}

namespace detail {

inline constexpr std::string_view peft_prefix = "base_model.model.";

BERTH_OUT_OF_LINE std::string peft_key(std::string_view module, char matrix) {
  return text(peft_prefix, module, ".lora_", std::string(1, matrix), ".weight");
}

inline lora_options parse_lora_config(const nlohmann::json& config,
                                      const std::filesystem::path& path) {
  require_of(path, string_in(member(config, "peft_type")) == "LORA", "peft_type is ",
             member(config, "peft_type").dump(), "; berth reads LORA");
  // Anything else changes what the adapter computes, also what a later PEFT may add.
  static const std::set<std::string_view> understood{"peft_type",
                                                     "peft_version",
                                                     "r",
                                                     "lora_alpha",
                                                     "lora_dropout",
                                                     "use_rslora",
                                                     "target_modules",
                                                     "layers_to_transform",
                                                     "layers_pattern",
                                                     "exclude_modules",
                                                     "base_model_name_or_path",
                                                     "revision",
                                                     "inference_mode",
                                                     "auto_mapping",
                                                     "megatron_core",
                                                     "qalora_group_size",
                                                     "eva_config",
                                                     "ensure_weight_tying"};
  for (const auto& [key, value] : config.get_ref<const nlohmann::json::object_t&>()) {
    const std::string_view word = string_in(value);
    // The other initialisations also change the base model's weights.
    const bool plain_start = key == "init_lora_weights" && (value == true || word == "gaussian" ||
                                                            word == "eva" || word == "orthogonal");
    require_of(path,
               understood.contains(key) || inactive(value) || plain_start ||
                   (key == "bias" && word == "none") || (key == "task_type" && word == "CAUSAL_LM"),
               printable(key), " is ", printable(value.dump()), ", which berth does not implement");
  }
  const auto number = [&](const char* key, double otherwise) {
    const nlohmann::json& value = member(config, key);
    require_of(path, value.is_null() || value.is_number(), key, " is ", printable(value.dump()),
               ", not a number");
    return value.is_null() ? otherwise : value.get<double>();
  };
  lora_options options{count_in(member(config, "r")),
                       number("lora_alpha", 8),
                       number("lora_dropout", 0),
                       {},
                       member(config, "use_rslora") == true};
  require_of(path, options.rank >= 1, "r is ", printable(member(config, "r").dump()),
             ", not a rank of at least 1");
  require_of(path, options.dropout >= 0 && options.dropout < 1, "lora_dropout is ", options.dropout,
             ", not at least 0 and below 1");
  // With a pattern or a choice of layers, the targets stay empty and follow from the tensors.
  const nlohmann::json& targets = member(config, "target_modules");
  if (targets.is_array() && member(config, "layers_to_transform").is_null() &&
      inactive(member(config, "exclude_modules"))) {
    for (const nlohmann::json& target : targets) options.targets.emplace_back(string_in(target));
  }
  return options;
}

BERTH_OUT_OF_LINE lora_options with_rank(lora_options options, i64 rank) {
  const double ratio = static_cast<double>(rank) / static_cast<double>(options.rank);
  options.alpha *= options.rank_stabilized ? std::sqrt(ratio) : ratio;
  options.rank = rank;
  return options;
}

BERTH_OUT_OF_LINE std::string lora_config_text(const lora_options& options,
                                               const std::string& base_model) {
  nlohmann::json config{{"peft_type", "LORA"},
                        {"task_type", "CAUSAL_LM"},
                        {"base_model_name_or_path", base_model},
                        {"r", options.rank},
                        {"lora_alpha", options.alpha},
                        {"lora_dropout", options.dropout},
                        {"target_modules", options.targets},
                        {"use_rslora", options.rank_stabilized},
                        {"bias", "none"},
                        {"inference_mode", true}};
  if (options.alpha == std::floor(options.alpha) && std::abs(options.alpha) < 1e15)
    config["lora_alpha"] = static_cast<i64>(options.alpha);
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

inline std::filesystem::path adapter_weights_in(const std::filesystem::path& folder) {
  auto path = folder / "adapter_model.safetensors";
  require_of(folder, exists(path) || !exists(folder / "adapter_model.bin"),
             "adapter_model.bin is a pickle file, which berth does not read; save the "
             "adapter as safetensors");
  return path;
}

}  // namespace detail

BERTH_OUT_OF_LINE peft_adapter::peft_adapter(const std::filesystem::path& folder)
    : options_(detail::parse_lora_config(detail::read_json_file(folder / "adapter_config.json"),
                                         folder / "adapter_config.json")),
      file_(detail::adapter_weights_in(folder)) {
  using namespace detail;
  constexpr std::size_t suffix = std::string_view(".lora_A.weight").size();
  for (const std::string& key : file_.names()) {
    const bool long_enough = key.size() > peft_prefix.size() + suffix;
    const std::string module =
        long_enough ? key.substr(peft_prefix.size(), key.size() - peft_prefix.size() - suffix) : "";
    require_of(file_.path(), key == peft_key(module, 'A') || key == peft_key(module, 'B'),
               printable(key), " is not a LoRA matrix of a linear layer");
    if (key == peft_key(module, 'A')) modules_.push_back(module);
    for (const char matrix : {'A', 'B'})
      require_of(file_.path(), file_.contains(peft_key(module, matrix)),
                 printable(peft_key(module, matrix)), " is missing");
  }
  if (options_.targets.empty()) options_.targets = modules_;
}

BERTH_OUT_OF_LINE void peft_adapter::require_module(const std::string& module,
                                                    const shape& weight) const {
  using namespace detail;
  for (const auto& [matrix, extents] : {std::pair('A', shape{options_.rank, weight[1]}),
                                        std::pair('B', shape{weight[0], options_.rank})}) {
    const std::string key = peft_key(module, matrix);
    require_of(file_.path(), file_.contains(key), key,
               " is missing; is this the adapter's base model?");
    require_of(file_.path(), file_.shape_of(key) == extents, key, " has shape ",
               file_.shape_of(key), ", but this model and rank need ", extents);
  }
}

}  // namespace berth
