// Writing adapters and checkpoints.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/io/detail/hub_cache.hpp>
#include <berth/models/detail/generation_config.hpp>
#include <berth/models/detail/model_ends.hpp>
#include <berth/models/save.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <set>

namespace berth {
namespace detail {

/// `options` with targets that match exactly `modules`, since peft drops any other. The default
/// targets miss Phi-3's fused layers, and would also match a tower's.
BERTH_LAZY inline lora_options covering(lora_options options,
                                        const std::vector<std::string>& modules) {
  const bool by_default = options.targets == lora_options::all_projections();
  if (by_default && !modules.empty() && hub_name(modules[0]) != modules[0])
    options.targets = modules;
  for (const std::string& module : modules) {
    if (rank_factor(options, module) > 0) continue;
    options.targets.push_back(by_default ? last_part(module) : module);
  }
  return options;
}

/// `options` with each adapted layer's whole name as a target. peft would also apply a short name
/// to towers that berth has not loaded.
BERTH_LAZY inline lora_options without_towers(lora_options options,
                                              const parameter_list& parameters) {
  std::vector<std::string> targets;
  for (const parameter& each : parameters) {
    if (!each.name().ends_with(".adapter.a")) continue;
    const std::string module = each.name().substr(0, each.name().rfind(".adapter."));
    if (const std::string experts = experts_of(module); rank_factor(options, module) == 2)
      targets.insert(targets.end(), {experts + ".gate_proj", experts + ".up_proj"});
    else
      targets.push_back(options.covers(module + ".weight") ? module + ".weight" : module);
  }
  options.targets = std::move(targets);
  return options;
}

/// Adds the matrices of `parameters` to what `writer` has, and writes both files.
BERTH_LAZY inline void write_adapter(const std::filesystem::path& folder, safetensors_writer writer,
                                     const parameter_list& parameters, const lora_options& options,
                                     const adapter_base& base) {
  writer.set_metadata("format", "pt");
  if (!base.quantization.empty()) writer.set_metadata(base_quantization_key, base.quantization);
  i64 rank = options.rank;
  std::vector<std::string> modules;
  for (const parameter& each : parameters) {
    const std::string_view name = each.name();
    require(
        name.ends_with(".adapter.a") || name.ends_with(".adapter.b"), "save_adapter: ", name,
        " is not part of an adapter; for modules_to_save, pass the model's weights and options");
    if (name.back() != 'a') continue;
    modules.emplace_back(name.substr(0, name.rfind(".adapter.")));
    if (experts_of(modules.back()).empty() && options.rank_pattern.empty()) rank = each.shape()[0];
  }
  for (const parameter& each : parameters) {
    const std::string module = each.name().substr(0, each.name().rfind(".adapter."));
    add_erased(writer,
               peft_key(stored_module(module, modules), each.name().back() == 'a' ? 'A' : 'B'),
               access::of(each).value);
  }
  writer.save(folder / "adapter_model.safetensors");
  write_text(folder / "adapter_config.json",
             lora_config_text(covering(with_rank(options, rank), modules), modules, base));
}

BERTH_LAZY inline adapter_base base_of(const model_weights& weights,
                                       const std::string& given_name) {
  if (!weights.source()) return {given_name};
  const auto format = weights.source()->options().quantize;
  adapter_base base{.name = given_name, .quantization = format ? to_string(*format) : "off"};
  if (!given_name.empty()) return base;
  const std::filesystem::path& folder = weights.source()->folder();
  const hub_model known =
      hub_model_in(folder).value_or(hub_model{weakly_canonical(absolute(folder)), ""});
  return {known.name, known.revision, base.quantization};
}

/// Adds a tensor that is computed only when the writer reaches it.
BERTH_LAZY inline void add_later(safetensors_writer& writer, const std::string& name,
                                 const shape& extents, dtype type,
                                 const std::function<array()>& make) {
  const auto add = [&]<class T>(T) {
    writer.add(name, extents,
               [=] { return access::make<T, erased_device>(as_type(make(), type)); });
  };
  if (type == dtype::f32) add(float{});
  if (type == dtype::bf16) add(bf16{});
  if (type == dtype::f16) add(f16{});
}

/// Writes `writer`'s tensors and the unused ones of `start`, config.json, and the companion files.
BERTH_LAZY inline void write_checkpoint(const std::filesystem::path& folder,
                                        safetensors_writer writer, const model_weights& start,
                                        nlohmann::json config, dtype type,
                                        const companion_contents& companions) {
  if (const std::optional<checkpoint>& source = start.source()) {
    for (const std::string& name : source->names()) {
      if (!is_unused(start.config(), name)) continue;
      add_later(writer, name, source->shape_of(name), type, [&stored = *source, name, type] {
        return load_erased(stored, name, device_for<cpu<0>>(), type, false).plain.value;
      });
    }
  }
  writer.set_metadata("format", "pt");
  writer.save(folder / "model.safetensors");
  config["dtype"] = type == dtype::f32 ? "float32" : (type == dtype::bf16 ? "bfloat16" : "float16");
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  for (const char* part : {"text_config", "vision_config", "audio_config"}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (member(config, part).contains(key)) config[part][key] = config["dtype"];
    }
  }
  for (const char* key : {"quantization_config", "compression_config", "transformers_weights"})
    config.erase(key);
  write_text(folder / "config.json", config.dump(2) + "\n");
  for (const auto& [name, contents] : companions) write_text(folder / name, contents);
}

/// A stack of experts is one parameter, but a checkpoint has a tensor for each expert.
BERTH_LAZY inline std::vector<std::pair<std::string, variable>> as_in_checkpoint(
    const parameter_list& parameters, const model_weights& model) {
  std::vector<std::pair<std::string, variable>> all;
  for (const parameter& each : parameters) {
    const array& values = access::of(each).value;
    if (values.rank() != 3 || model.contains(each.name())) {
      all.emplace_back(each.name(), access::of(each));
      continue;
    }
    const std::string module = module_of(each.name()), matrix = last_part(module);
    for (i64 i = 0; i < values.extents[0]; ++i) {
      all.emplace_back(expert_tensor(module_of(module), i, matrix.c_str()),
                       reshaped(sliced(values, 0, i, 1), axes(values.extents, 1, 3)));
    }
  }
  return all;
}

/// Adds an adapter's terms to single matrices. The experts of a layer come one after another, so
/// their adapters are kept until those of the next layer are needed.
class adapter_merger {
 public:
  /// `options` are resolved.
  adapter_merger(const peft_adapter& adapter, lora_options options, const decoder_config& config)
      : adapter_(&adapter), options_(std::move(options)), config_(&config) {}

  BERTH_LAZY void add_to(const array& values, const std::string& name, const tensor_spec& spec) {
    if (spec.role == tensor_role::stack) {
      const std::string fused = adapter_name(*config_, name);
      for (i64 i = 0; adapts(fused) && i < values.extents[0]; ++i) {
        const array own = reshaped(sliced(values, 0, i, 1), axes(values.extents, 1, 3));
        add_expert(own, fused, i, 0, spec.inputs_first);
      }
      return;
    }
    if (!name.ends_with(".weight")) return;
    const std::string module = module_of(name), expert = module_of(module),
                      layer = module_of(expert);
    for (const std::string& spelt : {module, memory_name(module)}) {
      if (!adapts(spelt)) continue;
      const auto [a, b] = adapter_->load<cpu<0>>(spelt);
      return multiply_into(values, access::of(b).value, access::of(a).value,
                           options_of(options_, adapter_name(*config_, module)).scale(), 1);
    }
    const std::string fused = adapter_name(*config_, layer) +
                              (module.ends_with(".down_proj") ? ".down_proj" : ".gate_up_proj");
    if (spec.role != tensor_role::expert || !adapts(fused)) return;
    add_expert(values, fused, std::stoll(expert.substr(layer.size() + 1)),
               module.ends_with(".up_proj") ? values.extents[0] : 0, false);
  }

 private:
  /// `values` has the outputs from `top` on.
  BERTH_LAZY void add_expert(const array& values, const std::string& fused, i64 index, i64 top,
                             bool inputs_first) {
    if (!kept_.contains(fused)) {
      if (kept_.size() == 2) kept_.clear();
      kept_[fused] = adapter_->load<cpu<0>>(fused);
    }
    const lora_options own = options_of(options_, fused);
    const i64 rows = values.extents[inputs_first ? 1 : 0];
    const array all_b = sliced(access::of(kept_[fused].second).value, 0, top, rows);
    const array by_expert = reshaped(all_b, {rows, own.rank, all_b.extents[1] / own.rank});
    const array b = reshaped(sliced(by_expert, 2, index, 1), {rows, own.rank});
    const array a = sliced(access::of(kept_[fused].first).value, 0, index * own.rank, own.rank);
    multiply_into(values, inputs_first ? transposed(a) : b, inputs_first ? transposed(b) : a,
                  own.scale(), 1);
  }

  bool adapts(const std::string& module) const {
    return std::ranges::count(adapter_->modules(), module) > 0;
  }

  const peft_adapter* adapter_;
  lora_options options_;
  const decoder_config* config_;
  std::map<std::string, std::pair<tensor<float, cpu<0>>, tensor<float, cpu<0>>>> kept_;
};

BERTH_LAZY inline dtype type_in_config(const nlohmann::json& config) {
  const config_reader reader(config);
  const std::string name = reader.text("dtype", reader.text("torch_dtype"));
  return name == "bfloat16" ? dtype::bf16 : (name == "float16" ? dtype::f16 : dtype::f32);
}

inline constexpr const char* generation_config_file = "generation_config.json";

/// Adds the companions that a folder has. Files of two tokenizers would contradict each other, so a
/// vocabulary takes away all that belongs to the earlier one.
BERTH_LAZY inline void overlay(companion_contents& companions,
                               const std::filesystem::path& folder) {
  if (folder.empty()) return;
  const auto has = [&](const char* name) { return exists(folder / name); };
  if (has("tokenizer.json") || has("tokenizer.model") || has("vocab.json")) {
    std::erase_if(companions, [](const auto& file) {
      return file.first != generation_config_file && !file.first.ends_with("processor_config.json");
    });
  }
  for (const char* name : companion_files) {
    if (!has(name)) continue;
    const input_file file(folder / name);
    companions[name] = file.read(0, file.size());
  }
}

/// How much of an adapter's update survives when the merged weights are rounded: the projection of
/// the rounded update on the exact one, from evenly spaced elements.
class kept_update {
 public:
  explicit kept_update(dtype stored) : stored_(stored) {}

  struct sample {
    std::vector<float> values;
    i64 stride = 1;
  };

  /// Of a dense f32 array's first `count` elements. Waits.
  BERTH_LAZY static sample sample_of(const array& x, i64 count) {
    const i64 stride = (count >> 14) | 1, taken = count / stride;
    const array grid =
        reshaped(sliced(reshaped(x, {x.elements()}), 0, 0, taken * stride), {taken, stride});
    sample out{std::vector<float>(static_cast<std::size_t>(taken)), stride};
    download(out.values.data(), sliced(grid, 1, 0, 1));
    return out;
  }

  void add(const sample& before, const sample& after) {
    const auto weight = static_cast<double>(before.stride);
    for (std::size_t i = 0; i < before.values.size(); ++i) {
      const double exact = static_cast<double>(after.values[i]) - before.values[i];
      kept_ += weight * exact * (rounded(after.values[i]) - rounded(before.values[i]));
      whole_ += weight * exact * exact;
    }
  }

  /// 1 if there is no update.
  double share() const { return whole_ > 0 ? kept_ / whole_ : 1; }

 private:
  double rounded(float value) const {
    if (stored_ == dtype::f32) return value;
    return stored_ == dtype::bf16 ? static_cast<float>(bf16(value))
                                  : static_cast<float>(f16(value));
  }

  dtype stored_;
  double kept_ = 0, whole_ = 0;
};

/// Returns the share of the adapter's update that rounding to `stored` has kept.
BERTH_LAZY inline double write_merged(const std::filesystem::path& folder,
                                      const model_weights& base, const peft_adapter& adapter,
                                      dtype stored) {
  const decoder_options options = base.resolve({.adapter = &adapter});
  const model_ends ends(base, options);
  device& place = device_for<cpu<0>>();
  const auto base_values = [&](const std::string& name) {
    const weight_data own = load_erased(base, name, place, dtype::f32, true);
    const array values = own.values(dtype::f32);
    return own.packed && spec_in(base, name).inputs_first ? as_dense(transposed(values, 1, 2))
                                                          : values;
  };
  kept_update kept(stored);
  safetensors_writer writer;
  for (const std::string& end : {ends.embedding, ends.head}) {
    add_later(writer, name_in_files(base.config(), end), ends.extents, stored, [&, end] {
      array values = ends.read(place, dtype::f32, end).values(dtype::f32);
      if (ends.in_adapter(end) == nullptr || stored == dtype::f32) return values;
      const array before = base_values(ends.in_model(end));
      const i64 count = smaller(before.elements(), values.elements());
      kept.add(kept_update::sample_of(before, count), kept_update::sample_of(values, count));
      return values;
    });
    if (ends.tied) break;
  }
  adapter_merger merger(adapter, options.lora.value(), base.config());
  for (const auto& entry : base.tensor_shapes()) {
    if (entry.first == ends.embedding || entry.first == ends.head) continue;
    add_later(writer, name_in_files(base.config(), entry.first), entry.second, stored,
              [&, name = entry.first] {
                array values = base_values(name);
                const auto before = kept_update::sample_of(values, values.elements());
                merger.add_to(values, name, spec_in(base, name));
                kept.add(before, kept_update::sample_of(values, values.elements()));
                return values;
              });
  }
  nlohmann::json config = base.config_json();
  set_text_setting(config, "tie_word_embeddings", ends.tied);
  set_text_setting(config, "vocab_size", ends.extents[0]);
  write_checkpoint(folder, std::move(writer), base, std::move(config), stored,
                   read_companions(base, adapter.folder()));
  return kept.share();
}

}  // namespace detail

BERTH_OUT_OF_LINE void save_adapter(const std::filesystem::path& folder,
                                    const parameter_list& parameters, const lora_options& options,
                                    const std::string& base_model) {
  detail::write_adapter(folder, {}, parameters, options, {base_model});
}

BERTH_OUT_OF_LINE void save_adapter(const std::filesystem::path& folder,
                                    const parameter_list& parameters, const model_weights& weights,
                                    const decoder_options& options, const std::string& base_model) {
  using namespace detail;
  const decoder_options resolved = weights.resolve(options);
  require(resolved.lora.has_value(), "save_adapter: the options train no adapter");
  const model_ends ends(weights, resolved);
  safetensors_writer writer;
  parameter_list matrices = parameters;
  for (const auto& [end, learns] :
       {std::pair(ends.embedding, ends.trains_embedding), {ends.head, ends.trains_head}}) {
    const std::string own = ends.tied ? ends.embedding : end;
    const std::string key = peft_key(adapter_name(weights.config(), end));
    if (learns) {
      require(std::ranges::count(parameters, own, &parameter::name) > 0,
              "save_adapter: modules_to_save covers ", own, ", which is not among the parameters");
      for (const parameter& each : parameters) {
        if (each.name() == own)
          add_erased(writer, key, access::of(each).value, shard_of(access::of(each)));
      }
      std::erase_if(matrices, [&](const parameter& each) { return each.name() == own; });
    } else if (const std::string* name = ends.in_adapter(end)) {
      add_later(writer, key, ends.extents, dtype::f32, [&ends, name] {
        return load_erased(*ends.adapter, *name, device_for<cpu<0>>(), dtype::f32);
      });
    }
  }
  write_adapter(folder, std::move(writer), matrices,
                weights.config().wrapper ? without_towers(resolved.lora.value(), matrices)
                                         : resolved.lora.value(),
                base_of(weights, base_model));
}

BERTH_OUT_OF_LINE void save_checkpoint(const std::filesystem::path& folder,
                                       const parameter_list& parameters,
                                       const model_weights& start) {
  save_checkpoint(folder, parameters, start, read_companions(start));
}

BERTH_OUT_OF_LINE companion_contents read_companions(const model_weights& start,
                                                     const std::filesystem::path& adapter,
                                                     const std::filesystem::path& tokenizer) {
  using namespace detail;
  companion_contents companions;
  if (start.source()) overlay(companions, start.source()->folder());
  overlay(companions, adapter);
  // The settings for sampling stay those of the model, whichever tokenizer tokenized the data.
  auto settings = companions.extract(generation_config_file);
  overlay(companions, tokenizer);
  if (settings) companions[generation_config_file] = std::move(settings.mapped());

  std::vector<std::int32_t> stops;
  if (!adapter.empty() || exists(tokenizer))
    stops = generation_config(start, adapter).stop_tokens();
  if (exists(tokenizer)) {
    for (const std::int32_t id : generation_config(start, tokenizer).stop_tokens()) {
      if (std::ranges::count(stops, id) == 0) stops.push_back(id);
    }
  }
  if (stops.empty() || (!companions.contains(generation_config_file) &&
                        stops == generation_config(start, {}).stop_tokens()))
    return companions;
  std::string& text = companions.try_emplace(generation_config_file, "{}").first->second;
  nlohmann::json config = parse_json(text, generation_config_file);
  const nlohmann::json& before = member(config, "eos_token_id");
  if (before == nlohmann::json(stops) || (stops.size() == 1 && before == stops[0]))
    return companions;
  config["eos_token_id"] = stops;
  text = config.dump(2) + "\n";
  return companions;
}

BERTH_OUT_OF_LINE void save_checkpoint(const std::filesystem::path& folder,
                                       const parameter_list& parameters, const model_weights& start,
                                       const companion_contents& companions) {
  using namespace detail;
  auto trained = as_in_checkpoint(parameters, start);
  std::size_t tensors = 0;
  for (const auto& [name, extents] : start.tensor_shapes()) {
    ++tensors;
    if (!start.is_buffer(name) || parameters.empty()) continue;
    const dtype type = access::of(parameters[0]).value.type;
    trained.emplace_back(name,
                         load_erased(start, name, device_for<cpu<0>>(), type, false).plain.value);
  }
  std::set<std::string> names;
  for (const auto& entry : trained) names.insert(entry.first);
  require(names.size() == tensors, "save_checkpoint: the model has ", tensors, " tensors, but ",
          names.size(), " are trained; save an adapter with save_adapter");
  safetensors_writer writer;
  for (const auto& [name, values] : trained) {
    require(start.contains(name), "save_checkpoint: the model has no tensor ", name);
    add_erased(writer, name_in_files(start.config(), name), values.value, shard_of(values));
  }
  write_checkpoint(folder, std::move(writer), start, start.config_json(),
                   access::of(parameters[0]).value.type, companions);
}

BERTH_OUT_OF_LINE dtype merge_adapter(const std::filesystem::path& folder,
                                      const model_weights& base, const peft_adapter& adapter,
                                      std::optional<dtype> type) {
  using namespace detail;
  std::error_code missing;
  require(!base.source() || !equivalent(folder, base.source()->folder(), missing),
          "merge_adapter: ", folder, " is the base model's own folder; choose another");
  const dtype stored = type.value_or(type_in_config(base.config_json()));
  require(is_floating(stored), "merge_adapter: a model cannot be stored as ", stored);
  if (write_merged(folder, base, adapter, stored) >= 0.9 || type) return stored;
  write_merged(folder, base, adapter, dtype::f32);
  return dtype::f32;
}

}  // namespace berth
