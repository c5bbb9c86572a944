// Reading and checking PEFT's files, and writing its configuration.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/io/adapter.hpp>
#include <berth/io/detail/lora_config.hpp>

#include <charconv>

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

BERTH_OUT_OF_LINE std::string peft_key(std::string_view tensor) {
  return text(peft_prefix, tensor);
}

inline constexpr std::string_view language_prefix = "model.language_model.";

BERTH_OUT_OF_LINE std::string hub_name(const std::string& name) {
  if (name.starts_with(language_prefix)) return "model." + name.substr(language_prefix.size());
  return name.starts_with("model.visual.") ? name.substr(name.find('.') + 1) : name;
}

BERTH_OUT_OF_LINE std::string memory_name(const std::string& name) {
  const std::string own = hub_name(name);
  if (own.starts_with("model.")) return text(language_prefix, own.substr(own.find('.') + 1));
  return own.starts_with("visual.") ? "model." + own : own;
}

BERTH_OUT_OF_LINE std::string experts_of(const std::string& module) {
  for (const char* ending : {".experts.gate_up_proj", ".experts.down_proj"}) {
    if (module.ends_with(ending)) return module.substr(0, module.rfind('.'));
  }
  return "";
}

inline bool names_stack(const std::string& target, const std::string& module) {
  return target != "down_proj" && !experts_of(module).empty() &&
         lora_options::matches(target, module);
}

BERTH_OUT_OF_LINE bool names_stack(const lora_options& options, const std::string& module) {
  return std::ranges::any_of(options.targets,
                             [&](const std::string& each) { return names_stack(each, module); });
}

BERTH_OUT_OF_LINE int rank_factor(const lora_options& options, const std::string& module) {
  const std::string experts = experts_of(module);
  if (experts.empty()) return options.covers(module) || options.covers(module + ".weight") ? 1 : 0;
  if (!options.projections_cover_experts) return names_stack(options, module) ? 1 : 0;
  if (module.ends_with(".gate_up_proj")) {
    const bool gate = options.covers(experts + ".gate_proj");
    require(gate == options.covers(experts + ".up_proj"),
            "the experts' gate_proj and up_proj share one adapter, so target both or neither");
    if (gate) return 2;
  }
  return options.covers(module) ? 1 : 0;
}

BERTH_OUT_OF_LINE lora_options options_of(lora_options options, const std::string& module) {
  const int factor = larger(rank_factor(options, module), 1);
  const std::string key = options.covers(module + ".weight") ? module + ".weight" : module;
  options.rank = first_match(options.rank_pattern, key).value_or(factor * options.rank);
  options.alpha = first_match(options.alpha_pattern, key).value_or(factor * options.alpha);
  return options;
}

BERTH_OUT_OF_LINE std::string stored_module(const std::string& module,
                                            const std::vector<std::string>& all) {
  const std::string experts = experts_of(module), down = experts + ".down_proj";
  if (experts.empty()) return module;
  return module != down && std::ranges::count(all, down) > 0 ? experts + ".base_layer" : experts;
}

BERTH_OUT_OF_LINE lora_options with_rank(lora_options options, i64 rank) {
  const double ratio = static_cast<double>(rank) / static_cast<double>(options.rank);
  options.alpha *= options.rank_stabilized ? std::sqrt(ratio) : ratio;
  options.rank = rank;
  return options;
}

BERTH_OUT_OF_LINE std::string lora_config_text(const lora_options& options,
                                               const std::vector<std::string>& modules,
                                               const adapter_base& base) {
  // peft itself turns the other names into those of the experts' parameters.
  std::vector<std::string> layers, parameters;
  for (const std::string& target : options.targets) {
    const bool fused = std::ranges::any_of(
        modules, [&](const std::string& module) { return names_stack(target, module); });
    (fused || target.ends_with(".weight") ? parameters : layers).push_back(target);
  }
  nlohmann::json config{{"peft_type", "LORA"},
                        {"task_type", "CAUSAL_LM"},
                        {"base_model_name_or_path", base.name},
                        {"r", options.rank},
                        {"lora_alpha", options.alpha},
                        {"lora_dropout", options.dropout},
                        {"target_modules", layers},
                        {"use_rslora", options.rank_stabilized},
                        {"bias", "none"},
                        {"inference_mode", true}};
  if (!base.revision.empty()) config["revision"] = base.revision;
  if (!parameters.empty()) config["target_parameters"] = parameters;
  if (!options.rank_pattern.empty()) config["rank_pattern"] = options.rank_pattern;
  if (!options.alpha_pattern.empty()) config["alpha_pattern"] = options.alpha_pattern;
  if (!options.modules_to_save.empty()) config["modules_to_save"] = options.modules_to_save;
  if (options.ensure_weight_tying) config["ensure_weight_tying"] = true;
  if (options.alpha == std::floor(options.alpha) && std::abs(options.alpha) < 1e15)
    config["lora_alpha"] = static_cast<i64>(options.alpha);
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

BERTH_LAZY inline std::filesystem::path adapter_weights_in(const std::filesystem::path& folder) {
  auto path = folder / "adapter_model.safetensors";
  require_of(folder, exists(path) || !exists(folder / "adapter_model.bin"),
             "adapter_model.bin is a pickle file, which berth does not read; save the "
             "adapter as safetensors");
  return path;
}

}  // namespace detail

BERTH_OUT_OF_LINE peft_adapter::peft_adapter(const std::filesystem::path& folder)
    : options_(read_config(folder / "adapter_config.json")),
      file_(detail::adapter_weights_in(folder)) {
  for (const std::string& key : file_.names()) sort_key(key);
  fuse_single_experts();
  name_experts();
  // PEFT ignores the names of modules that a model lacks, such as "score".
  std::erase_if(options_.modules_to_save, [&](const std::string& module) {
    const bool stored = std::any_of(saved_.begin(), saved_.end(), [&](const auto& entry) {
      return ("." + entry.first).find("." + detail::hub_name(module) + ".") != std::string::npos;
    });
    const bool in_every_model = lora_options::matches(module, "model.embed_tokens") ||
                                lora_options::matches(module, "lm_head");
    detail::require_of(folder / "adapter_config.json", stored || !in_every_model,
                       "modules_to_save lists ", module, ", but ", file_.path().filename(),
                       " has no weight for it");
    return !stored;
  });
}

BERTH_OUT_OF_LINE std::string peft_adapter::base_quantization() const {
  const auto recorded = [](const safetensors_file& file, const char* key) {
    return file.metadata().contains(key) ? file.metadata().at(key) : "";
  };
  std::string own = recorded(file_, detail::base_quantization_key);
  // Older checkpoints have it only in the training state, under this key.
  const std::filesystem::path state = folder() / "training_state.safetensors";
  return own.empty() && exists(state) ? recorded(safetensors_file(state), "--quantize") : own;
}

BERTH_OUT_OF_LINE lora_options peft_adapter::read_config(const std::filesystem::path& path) {
  using namespace detail;
  const nlohmann::json config = read_json_file(path);
  unknown_keys_ = check_lora_config(config, path);
  const lora_settings settings{config, path};
  // With a pattern or a choice of layers, the targets stay empty and follow from the tensors.
  const bool listed = !member(config, "target_modules").is_string() &&
                      member(config, "layers_to_transform").is_null() &&
                      inactive(member(config, "exclude_modules"));
  lora_options options{
      .rank = config.contains("r") ? count_in(config["r"]) : 8,
      .alpha = settings.number("lora_alpha", 8),
      .dropout = settings.number("lora_dropout", 0),
      .targets = listed ? settings.names("target_modules") : std::vector<std::string>{},
      .rank_stabilized = settings.flag("use_rslora"),
      .modules_to_save = settings.names("modules_to_save"),
      .ensure_weight_tying = settings.flag("ensure_weight_tying"),
      .rank_pattern = settings.patterns<i64>("rank_pattern"),
      .alpha_pattern = settings.patterns<double>("alpha_pattern")};
  if (member(config, "target_modules").is_array())
    experts_.targets = settings.names("target_modules");
  else
    experts_.targets.clear();
  for (const nlohmann::json& entry : member(config, "target_parameters")) {
    std::string target(string_in(entry));
    if (target.empty()) continue;
    if (target.find('.') == std::string::npos) target.insert(0, "experts.");
    experts_.targets.push_back(target);
  }
  if (listed) options.targets = experts_.targets;
  require_of(path, options.rank >= 1, "r is ", printable(member(config, "r").dump()),
             ", not a rank of at least 1");
  require_of(path, options.dropout >= 0 && options.dropout < 1, "lora_dropout is ", options.dropout,
             ", not at least 0 and below 1");
  return options;
}

BERTH_OUT_OF_LINE void peft_adapter::sort_key(const std::string& key) {
  using namespace detail;
  const auto has = [&](const char* part) { return key.find(part) != std::string::npos; };
  const bool matrix = key.ends_with(".lora_A.weight") || key.ends_with(".lora_B.weight");
  const bool whole = !has(".lora_") && (key.ends_with(".weight") || key.ends_with(".bias"));
  require_of(file_.path(), key.starts_with(peft_prefix) && (matrix || whole), printable(key),
             " is neither a LoRA matrix of a linear layer nor a whole weight of the model");
  std::string name = key.substr(peft_prefix.size());
  if (matrix) {
    const std::string module = name.substr(0, name.rfind(".lora_"));
    if (key == peft_key(module, 'A')) modules_.push_back(module);
    for (const char each : {'A', 'B'})
      require_of(file_.path(), file_.contains(peft_key(module, each)),
                 printable(peft_key(module, each)), " is missing");
    return;
  }
  // After a resize, PEFT also stores both halves of a saved module's wrapper. They are unused: the
  // trained weight has a plain key.
  if (has(".original_module.") || has(".modules_to_save.")) return;
  constexpr std::string_view wrapped = ".base_layer";
  if (const auto at = name.find(wrapped); at != std::string::npos) name.erase(at, wrapped.size());
  require_of(file_.path(), saved_.emplace(hub_name(name), key).second, printable(name),
             " is stored twice");
}

BERTH_OUT_OF_LINE void peft_adapter::fuse_single_experts() {
  using namespace detail;
  constexpr std::string_view marker = ".experts.";
  std::erase_if(modules_, [&](const std::string& name) {
    const std::size_t at = name.rfind(marker);
    if (at == std::string::npos) return false;
    const std::string experts = name.substr(0, at + marker.size());
    std::uint16_t index = 0;
    std::from_chars(name.data() + experts.size(), name.data() + name.size(), index);
    const auto is = [&](const char* matrix) { return name == text(experts, i64{index}, matrix); };
    if (!is(".gate_proj") && !is(".up_proj") && !is(".down_proj")) return false;
    i64& count = singles_[experts + (is(".down_proj") ? "down_proj" : "gate_up_proj")];
    count = larger<i64>(count, index + 1);
    return true;
  });
  for (const auto& [module, count] : singles_) modules_.push_back(module);
}

BERTH_OUT_OF_LINE void peft_adapter::name_experts() {
  using namespace detail;
  const std::vector<std::string> stored = modules_;
  const bool listed = !options_.targets.empty();
  for (std::string& name : modules_) {
    const bool inner = name.ends_with(".experts.base_layer");
    const std::string experts = inner ? name.substr(0, name.rfind('.')) : name;
    if (inner || name.ends_with(".experts")) {
      const std::string gate_up = experts + ".gate_up_proj", down = experts + ".down_proj";
      if (inner || std::ranges::count(stored, experts + ".base_layer") > 0)
        name = inner ? gate_up : down;
      else if (!names_stack(experts_, gate_up) && experts_.covers(down))
        name = down;
      else if (names_stack(experts_, gate_up) || rank_factor(experts_, gate_up) > 0)
        name = gate_up;
    }
    if (listed) continue;
    const bool doubled = singles_.contains(name)
                             ? name.ends_with(".gate_up_proj")
                             : !names_stack(experts_, name) && rank_factor(experts_, name) == 2;
    if (doubled)
      options_.targets.insert(options_.targets.end(),
                              {experts_of(name) + ".gate_proj", experts_of(name) + ".up_proj"});
    else
      options_.targets.push_back(name);
  }
}

BERTH_OUT_OF_LINE std::vector<std::string> peft_adapter::single_keys(const std::string& module,
                                                                     char matrix) const {
  using namespace detail;
  const auto parts = module.ends_with(".down_proj") ? std::vector{".down_proj"}
                                                    : std::vector{".gate_proj", ".up_proj"};
  std::vector<std::string> keys;
  for (i64 expert = 0; expert < singles_.at(module); ++expert) {
    for (const char* part : parts) {
      const std::string& key =
          keys.emplace_back(peft_key(text(experts_of(module), ".", expert, part), matrix));
      require_of(file_.path(), file_.contains(key), printable(key), " is missing");
      const shape own = file_.shape_of(key);
      require_of(file_.path(), own.rank() == 2 && own == file_.shape_of(keys[0]), printable(key),
                 " has shape ", own, ", but all experts of a layer need matrices of one shape");
    }
  }
  return keys;
}

BERTH_OUT_OF_LINE shape peft_adapter::matrix_shape(const std::string& module, char matrix) const {
  using namespace detail;
  if (!singles_.contains(module)) {
    const std::string key = matrix_key(module, matrix);
    require_of(file_.path(), file_.contains(key), key,
               " is missing; is this the adapter's base model?");
    return file_.shape_of(key);
  }
  const std::vector<std::string> keys = single_keys(module, matrix);
  const shape own = file_.shape_of(keys[0]);
  const i64 count = std::ssize(keys);
  return matrix == 'A' ? shape{count * own[0], own[1]}
                       : shape{count / singles_.at(module) * own[0], count * own[1]};
}

BERTH_OUT_OF_LINE detail::array peft_adapter::load_matrix(detail::device& place,
                                                          const std::string& module,
                                                          char matrix) const {
  using namespace detail;
  if (!singles_.contains(module))
    return load_erased(file_, matrix_key(module, matrix), place, dtype::f32);
  // As peft fuses them: an expert's two As lie one after the other, and its Bs on a diagonal.
  const std::vector<std::string> keys = single_keys(module, matrix);
  const i64 experts = singles_.at(module), parts = std::ssize(keys) / experts;
  array all = filled(place, dtype::f32, matrix_shape(module, matrix), 0.0F);
  for (i64 i = 0; const std::string& key : keys) {
    const array own = load_erased(file_, key, place, dtype::f32);
    const i64 rows = own.extents[0], columns = own.extents[1], part = i % parts;
    if (matrix == 'A') {
      assign(sliced(all, 0, i * rows, rows), own);
    } else {
      const array by_expert = reshaped(all, {parts * rows, parts * columns, experts});
      const array block =
          sliced(sliced(by_expert, 0, part * rows, rows), 1, part * columns, columns);
      assign(sliced(block, 2, i / parts, 1), reshaped(own, {rows, columns, 1}));
    }
    ++i;
  }
  return all;
}

BERTH_OUT_OF_LINE std::string peft_adapter::matrix_key(const std::string& module,
                                                       char matrix) const {
  std::string plain = detail::peft_key(module, matrix);
  if (std::string older = detail::peft_key(detail::hub_name(module), matrix); file_.contains(older))
    return older;
  if (file_.contains(plain) || std::ranges::count(modules_, module) == 0) return plain;
  return detail::peft_key(detail::stored_module(module, modules_), matrix);
}

BERTH_OUT_OF_LINE std::vector<std::string> peft_adapter::saved_weights() const {
  std::vector<std::string> names;
  names.reserve(saved_.size());
  for (const auto& [name, key] : saved_) names.push_back(name);
  return names;
}

BERTH_OUT_OF_LINE const std::string& peft_adapter::key_of(const std::string& name) const {
  const auto found = saved_.find(name);
  detail::require_of(file_.path(), found != saved_.end(), "the adapter does not store ", name);
  return found->second;
}

BERTH_OUT_OF_LINE void peft_adapter::require_module(const std::string& module, const shape& weight,
                                                    std::optional<std::int64_t> rank) const {
  using namespace detail;
  const i64 ranks =
      (weight.rank() == 3 ? weight[0] : 1) * (rank ? *rank : options_of(options_, module).rank);
  for (const auto& [matrix, extents] :
       {std::pair('A', shape{ranks, weight[-1]}), std::pair('B', shape{weight[-2], ranks})}) {
    const shape own = matrix_shape(module, matrix);
    require_of(file_.path(), own == extents, matrix_key(module, matrix), " has shape ", own,
               ", but this model and rank need ", extents);
  }
}

}  // namespace berth
