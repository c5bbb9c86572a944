// Choosing a model's family, listing its tensors, and making its layers.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/io/detail/json.hpp>
#include <berth/models/detail/counting_device.hpp>
#include <berth/models/detail/layer_source.hpp>
#include <berth/nn/detail/lora_padding.hpp>

#include <set>

namespace berth::detail {

BERTH_OUT_OF_LINE u64 seed_for(u64 seed, std::string_view name) {
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

BERTH_OUT_OF_LINE std::string listed(const std::vector<std::string>& words) {
  std::string all;
  for (std::size_t i = 0; i < words.size(); ++i)
    all += (i == 0 ? "" : (i + 1 < words.size() ? ", " : " and ")) + words[i];
  return all;
}

BERTH_OUT_OF_LINE std::string name_in_files(const decoder_config& config, const std::string& name) {
  for (const auto& [own, stored] : config.names.stored_prefixes) {
    if (name.starts_with(own)) return stored + name.substr(own.size());
  }
  return name;
}

BERTH_OUT_OF_LINE bool is_unused(const decoder_config& config, const std::string& stored) {
  return std::ranges::any_of(config.names.unused_prefixes, [&](const std::string& prefix) {
    return stored.starts_with(prefix) || stored.starts_with("model." + prefix) ||
           stored.starts_with(name_in_files(config, prefix));
  });
}

BERTH_OUT_OF_LINE weight_data layer_source::tensor(const std::string& name,
                                                   const tensor_spec& spec) {
  const weight_data values = read_(name, spec);
  return spec.buffer ? values : listed_as(name, options_.full ? trained(name, values) : values);
}

BERTH_OUT_OF_LINE weight_data layer_source::trained(const std::string& name,
                                                    const weight_data& values) {
  const variable leaf = make_leaf(values.plain.value);
  parameters.push_back(access::typed<parameter>(name, leaf));
  return {leaf, nullptr};
}

BERTH_OUT_OF_LINE linear_data layer_source::linear(const std::string& module, const shape& extents,
                                                   bool bias, tensor_role role) {
  linear_data layer{tensor(module + ".weight", {extents, role}), {}, {}};
  if (bias) layer.bias = tensor(module + ".bias", {.extents = {extents[0]}, .initial = 0.0F}).plain;
  const std::string adapted = adapter_name(*config_, module);
  if (role != tensor_role::plain && options_.lora &&
      options_.lora->covers(role == tensor_role::router ? adapted + ".weight" : adapted))
    layer.adapter = adapter_for(adapted, extents);
  cost += static_cast<double>(extents.elements());
  return layer;
}

BERTH_OUT_OF_LINE experts_data layer_source::experts(const std::string& module, const shape& gate,
                                                     i64 active, const experts_options& options) {
  const auto stack = [&](const char* matrix, const shape& extents) {
    const auto name_of = [&](i64 i) { return expert_tensor(module, i, matrix); };
    const weight_data all = stacked_weights(
        gate[0], [&](i64 i) { return read_(name_of(i), {extents, tensor_role::expert}); }, name_of);
    const std::string name = text(module, ".", matrix, ".weight");
    return listed_as(name, options_.full ? trained(name, all) : all);
  };
  const auto adapter = [&](const std::string& own, const shape& extents) {
    const std::string name = adapter_name(*config_, own);
    expert_modules[name] = extents;
    const bool adapted = options_.lora && rank_factor(*options_.lora, name) > 0;
    return adapted ? adapter_for(name, extents) : adapter_data{};
  };
  const auto whole = [&](const char* matrix, i64 out, i64 in) {
    const shape extents = options.inputs_first ? shape{gate[0], in, out} : shape{gate[0], out, in};
    return tensor(
        text(module, matrix),
        {.extents = extents, .role = tensor_role::stack, .inputs_first = options.inputs_first});
  };
  const auto bias = [&](const char* name, i64 out) {
    return tensor(module + name, {.extents = {gate[0], out}, .initial = 0.0F}).plain;
  };
  const bool fused = options.gate.interleaved || options.inputs_first ||
                     has_(module + ".gate_up_proj") ||
                     (options.stacked && !has_(expert_tensor(module, 0, "gate_proj")));
  experts_data all = fused ? experts_data{whole(".gate_up_proj", 2 * gate[1], gate[2]),
                                          {},
                                          whole(".down_proj", gate[2], gate[1])}
                           : experts_data{stack("gate_proj", {gate[1], gate[2]}),
                                          stack("up_proj", {gate[1], gate[2]}),
                                          stack("down_proj", {gate[2], gate[1]})};
  if (options.bias) {
    all.gate_up_bias = bias(".gate_up_proj_bias", 2 * gate[1]);
    all.down_bias = bias(".down_proj_bias", gate[2]);
  }
  all.gate_up_adapter = adapter(module + ".gate_up_proj", {gate[0], 2 * gate[1], gate[2]});
  all.down_adapter = adapter(module + ".down_proj", {gate[0], gate[2], gate[1]});
  projections_cover_experts = projections_cover_experts && !options.stacked;
  cost += static_cast<double>(3 * active * gate[1] * gate[2]);
  return all;
}

BERTH_OUT_OF_LINE adapter_data layer_source::adapter_for(const std::string& module,
                                                         const shape& extents) {
  const erased_device_scope scope(*place_);
  const lora_options chosen = options_of(options_.lora.value(), module);
  const u64 seed = seed_for(options_.seed, module);
  const auto [a, b] = [&] {
    if (options_.adapter != nullptr) {
      const auto stored = options_.adapter->load<erased_device>(module);
      return std::pair(trainable(stored.first), trainable(stored.second));
    }
    const i64 ranks = (extents.rank() == 3 ? extents[0] : 1) * chosen.rank;
    const auto fresh =
        make_lora<erased_device>({extents[-2], extents[-1]}, ranks, chosen.scale(), seed);
    return std::pair(fresh.a, fresh.b);
  }();
  parameters.emplace_back(module + ".adapter.a", a);
  parameters.emplace_back(module + ".adapter.b", b);
  return {access::of(a), access::of(b), chosen.scale(), static_cast<float>(chosen.dropout), seed};
}

BERTH_OUT_OF_LINE void join_group(layer_group& group, bool pads_outputs, bool pads_inputs) {
  if (group.empty()) return;
  const weight_data& first = group[0].weight;
  const auto zeros = [&](bool wanted, int axis) {
    return wanted ? width_padding(first.place(), first.extents()[axis]) : 0;
  };
  join_weights(group, {zeros(pads_outputs, 0), zeros(pads_inputs, 1)});
}

BERTH_OUT_OF_LINE embedding_function default_embedding(std::size_t tensors) {
  return [tensors](const variable& embeddings, const any_tokens& /*batch*/) {
    activations all(tensors);
    all[0] = embeddings;
    return all;
  };
}

BERTH_OUT_OF_LINE norm_function default_final_norm(layer_source& source,
                                                   const decoder_config& config) {
  const tensor_spec spec{.extents = {config.hidden}, .initial = 1 - config.norm_offset};
  const norm_data norm{source.tensor(config.names.final_norm + ".weight", spec).plain,
                       config.norm_epsilon, config.norm_offset};
  return [norm](const variable& x) { return rms_norm_variable(x, norm); };
}

BERTH_OUT_OF_LINE std::shared_ptr<const configured_family> configure(
    const family_list& families, const nlohmann::json& contents,
    const std::filesystem::path& path) {
  const config_reader config(contents, path);
  const std::string type = config.text("model_type");
  std::vector<std::string> types;
  for (const family_entry& family : families) types.emplace_back(family.model_type);
  const std::string known = "; the types are " + listed(types);
  const auto found = std::ranges::find(families, type, &family_entry::model_type);
  config.check(found != families.end(), "model_type", ", which no family here implements" + known);
  auto family = found->configure(config);
  for (const char* key : {"vision_config", "audio_config", "text_config"}) {
    require_of(path, family->config().names.multimodal || !config.has(key), "this model has a ",
               key, ", but ", printable(type), " is the type of a text model alone", known);
  }
  require(family->config().images.has_value() == found->has_tower, "the family of ", type,
          " must have both make_tower and `images` in its config, or neither");
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    require_of(path, family->config().experts > 0 || !config.active(key) || config.count(key) == 1,
               "this model is a mixture of experts (", key, "), but ", printable(type),
               " is a dense type", known);
  }
  return family;
}

/// Targets match suffixes. A tower's layers are named with their parent, as "proj" alone would
/// match any part. A default target that a tower also has, such as "up_proj", is spelled in full.
BERTH_LAZY inline void name_targets(tensor_listing& all, const std::vector<std::string>& modules) {
  const auto add = [](std::vector<std::string>& list, const std::string& target) {
    if (std::ranges::count(list, target) == 0) list.push_back(target);
  };
  std::set<std::string> in_both;
  for (const std::string& module : modules) {
    const std::string last = last_part(module);
    if (!in_tower(module))
      add(all.lora_targets, last);
    else if (std::ranges::count(all.lora_targets, last) > 0)
      in_both.insert(last);
    else
      add(all.lora_targets, text(last_part(module_of(module)), ".", last));
  }
  for (const std::string& module : modules) {
    if (in_tower(module)) continue;
    add(all.default_targets,
        in_both.contains(last_part(module)) ? memory_name(module) : last_part(module));
  }
}

BERTH_OUT_OF_LINE tensor_listing list_tensors(const configured_family& family,
                                              layer_source::finder has) {
  const decoder_config& sizes = family.config();
  tensor_listing all;
  all.specs[embedding_name(sizes)] = {{sizes.vocabulary, sizes.hidden}, tensor_role::embedding};
  if (!sizes.tied)
    all.specs[head_name(sizes)] = {{sizes.vocabulary, sizes.hidden}, tensor_role::head};

  const auto dry = std::make_shared<counting_device>(device_kind::cpu);
  device& nowhere = *dry;
  std::vector<std::string> modules;
  const auto note = [&](const std::string& name, const tensor_spec& spec) {
    require(all.specs.emplace(name, spec).second, "layer_loader: the family asks twice for ", name);
    if (spec.role == tensor_role::projection) modules.push_back(module_of(name));
    return weight_data{allocate(nowhere, dtype::f32, spec.extents), nullptr};
  };
  layer_source lister(nowhere, dtype::f32, sizes, {}, note, std::move(has));
  for (i64 index = 0; index < sizes.blocks; ++index) family.make_block(lister, index);
  family.make_embedding(lister);
  family.make_final_norm(lister);
  if (sizes.images) family.make_tower(lister);
  const bool covered = all.projections_cover_experts = lister.projections_cover_experts;
  const auto first_of_tower = std::ranges::find_if(modules, in_tower);
  if (covered && !lister.expert_modules.empty())
    modules.insert(first_of_tower, {"gate_proj", "up_proj", "down_proj"});
  name_targets(all, modules);
  if (!covered)
    all.lora_targets.insert(all.lora_targets.end(), {"experts.gate_up_proj", "experts.down_proj"});
  all.expert_modules = std::move(lister.expert_modules);
  return all;
}

BERTH_OUT_OF_LINE std::map<std::string, shape> shapes_in(const tensor_specs& specs) {
  std::map<std::string, shape> all;
  for (const auto& [name, spec] : specs) all.emplace_hint(all.end(), name, spec.extents);
  return all;
}

}  // namespace berth::detail
