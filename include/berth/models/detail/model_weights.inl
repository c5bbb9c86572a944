// Checking a checkpoint and the options against a model's tensors, and reading those.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/model_weights.hpp>

#include <set>

namespace berth {
namespace detail {

/// A checkpoint may also have the names that transformers uses in memory. One of the model without
/// its head has no "model." before them.
BERTH_LAZY inline std::string name_in(const checkpoint& source, const decoder_config& config,
                                      const std::string& name) {
  constexpr std::string_view prefix = "model.";
  const std::string bare = name.substr(name.starts_with(prefix) ? prefix.size() : 0);
  for (const std::string& spelling : {name_in_files(config, name), name, memory_name(name), bare}) {
    if (source.contains(spelling)) return spelling;
  }
  return name;
}

/// berth does not quantize to MXFP4, so a random model's matrix gets random codes, with one scale.
BERTH_LAZY inline shared_quantized random_mxfp4(device& place, const quant_layout& layout,
                                                u64 seed) {
  auto q = std::make_shared<quantized_data>(layout);
  q->codes = as_type(random_array(place, dtype::f32, {layout.code_bytes()}, seed, false, 0, 255),
                     dtype::u8);
  q->scales = filled(place, dtype::u8, {layout.scale_count()}, 0);
  q->levels = upload(place, dtype::f32, {16}, levels_of(layout.format).data());
  q->scale_levels = filled(place, dtype::f32, {256}, 0x1p-7F);
  q->outer_scales = filled(place, dtype::f32, {1}, 1.0F);
  return q;
}

}  // namespace detail

BERTH_OUT_OF_LINE model_weights::model_weights(const detail::family_list& families,
                                               checkpoint source)
    : json_(std::make_shared<nlohmann::json>(source.config())), source_(source) {
  using namespace detail;
  const std::filesystem::path path = source.folder() / "config.json";
  describe(families, path);
  // A checkpoint may say that its head is tied and yet store one of its own, which then counts, as
  // it does in transformers.
  const std::string table = name_in(source, config(), embedding_name(config()));
  const std::string head = name_in(source, config(), head_name(config()));
  if (config().tied && source.contains(head) && source.contains(table) &&
      source.fingerprint(head) != source.fingerprint(table)) {
    auto untied = std::make_shared<nlohmann::json>(*json_);
    set_text_setting(*untied, "tie_word_embeddings", false);
    json_ = untied;
    describe(families, path);
  }
  check_source();
  if (source.has_adapter()) own_adapter_ = std::make_shared<peft_adapter>(source.folder());
}

BERTH_OUT_OF_LINE model_weights::model_weights(const detail::family_list& families,
                                               const nlohmann::json& config, std::uint64_t seed,
                                               std::optional<quant_format> quantize)
    : json_(std::make_shared<nlohmann::json>(config)), seed_(seed), quantize_(quantize) {
  describe(families, "config.json");
}

BERTH_OUT_OF_LINE void model_weights::describe(const detail::family_list& families,
                                               const std::filesystem::path& path) {
  family_ = detail::configure(families, *json_, path);
  detail::tensor_listing all = detail::list_tensors(*family_, [&](const std::string& name) {
    return source_ && source_->contains(detail::name_in(*source_, config(), name));
  });
  projections_cover_experts_ = all.projections_cover_experts;
  specs_ = std::make_shared<detail::tensor_specs>(std::move(all.specs));
  lora_targets_ = std::move(all.lora_targets);
  default_targets_ = std::move(all.default_targets);
  expert_modules_ = std::make_shared<std::map<std::string, shape>>(std::move(all.expert_modules));
}

BERTH_OUT_OF_LINE void model_weights::check_source() const {
  using detail::require_of;
  const checkpoint& stored = *source_;  // NOLINT(bugprone-unchecked-optional-access)
  // Some checkpoints repeat a tied head.
  std::set<std::string> used{stored_name(detail::head_name(config()))};
  for (const auto& [name, spec] : *specs_) {
    const std::string& own = *used.insert(stored_name(name)).first;
    require_of(stored.folder(), stored.contains(own), "the tensor ", name, " is missing");
    const shape extents = stored.is_quantized(own) ? spec.packed_extents() : spec.extents;
    require_of(stored.folder(), stored.shape_of(own) == extents, name, " has shape ",
               stored.shape_of(own), ", but config.json implies ", extents);
  }
  for (const std::string& name : stored.names()) {
    // Old checkpoints store RoPE's frequencies.
    require_of(stored.folder(),
               used.contains(name) || name.ends_with("rotary_emb.inv_freq") ||
                   detail::is_unused(config(), name),
               "the tensor ", detail::printable(name),
               " belongs to no part of the model that config.json describes");
  }
}

BERTH_OUT_OF_LINE std::string model_weights::stored_name(const std::string& name) const {
  if (!source_) return name;
  std::string own = detail::name_in(*source_, config(), name);
  if (name == detail::embedding_name(config()) && config().tied && !source_->contains(own))
    return detail::name_in(*source_, config(), detail::head_name(config()));
  return own;
}

BERTH_OUT_OF_LINE decoder_options model_weights::resolve(decoder_options options) const {
  using namespace detail;
  offload_options& offload = options.offload;
  require(offload.group >= 1 && offload.tile_tokens >= 1,
          "decoder: offload.group and offload.tile_tokens must be at least 1");
  offload.weights = offload.weights && !options.full;  // no block is frozen
  options.recompute = options.recompute || offload.activations;
  if (options.adapter == nullptr && own_adapter_) {
    const lora_options& own = own_adapter_->options();
    require(!options.full && (!options.lora || (options.lora->rank == own.rank &&
                                                options.lora->scale() == own.scale())),
            "decoder: the model's folder also holds an adapter of rank ", own.rank,
            ", which is part of the model; train that adapter on, or merge it first");
    options.adapter = own_adapter_.get();
  }
  if (options.adapter != nullptr) {
    const lora_options& stored = options.adapter->options();
    options.lora = with_rank(options.lora.value_or(stored), stored.rank);
    options.lora->rank_pattern = stored.rank_pattern;
    options.lora->alpha_pattern = stored.alpha_pattern;
    for (auto& [pattern, alpha] : options.lora->alpha_pattern)
      alpha *= stored.alpha != 0 ? options.lora->alpha / stored.alpha : 1;
  }
  require(!options.full || !options.lora, "decoder: train either all weights or an adapter");
  for (const auto& [name, spec] : *specs_) {
    require(!options.full || !is_quantized(name), "decoder: ", name,
            " is quantized and cannot be trained; train an adapter");
  }
  if (!options.lora) return options;
  check_saved_modules(*options.lora, options.adapter);
  if (!config().tied) options.lora->ensure_weight_tying = false;
  options.lora->projections_cover_experts = projections_cover_experts_;
  resolve_targets(options.lora->targets, options.adapter);
  check_adapted_experts(*options.lora, options.adapter);
  if (options.adapter != nullptr) check_adapted_layers(*options.lora, *options.adapter);
  require(!options.lora->targets.empty(), "decoder: the adapter has no target modules");
  require(options.lora->dropout >= 0 && options.lora->dropout < 1,
          "decoder: the adapter's dropout ", options.lora->dropout,
          " is not at least 0 and below 1");
  return options;
}

BERTH_OUT_OF_LINE void model_weights::refuse_target(const std::string& target) const {
  detail::fail("decoder: the adapter's module '", detail::printable(target),
               "' is not among this model's targets; berth adapts ", detail::listed(lora_targets_),
               " of its ", config().blocks, config().images ? " blocks and its tower" : " blocks");
}

BERTH_OUT_OF_LINE void model_weights::resolve_targets(std::vector<std::string>& targets,
                                                      const peft_adapter* adapter) const {
  using namespace detail;
  const bool stored = adapter != nullptr && targets == adapter->options().targets;
  if (!stored && targets == lora_options::all_projections()) targets = default_targets_;
  std::vector<std::string> layers, routers, stacks, convolutions;
  for (const auto& [name, spec] : *specs_) {
    if (spec.role == tensor_role::projection)
      layers.push_back(adapter_name(config(), module_of(name)));
    if (spec.role == tensor_role::router) routers.push_back(adapter_name(config(), name));
    if (in_tower(name) && spec.extents.rank() > 2)
      convolutions.push_back(memory_name(module_of(name)));
  }
  for (const auto& [module, extents] : *expert_modules_) {
    stacks.push_back(module);
    if (!projections_cover_experts_) continue;
    for (const char* matrix : {".gate_proj", ".up_proj", ".down_proj"})
      layers.push_back(module_of(module) + matrix);
  }
  const auto is_among = [](const std::string& target, const std::vector<std::string>& modules) {
    return std::ranges::any_of(
        modules, [&](const auto& each) { return lora_options::matches(target, each); });
  };
  const auto is_known = [&](const std::string& target) {
    return is_among(target, layers) || (target != "weight" && is_among(target, routers)) ||
           (target != "down_proj" && is_among(target, stacks));
  };
  for (std::string& target : targets) {
    if (contains(target + ".weight")) target = adapter_name(config(), target);
    if (!is_among(target, layers) && is_among(target + ".weight", routers)) target += ".weight";
  }
  // peft ignores stored targets that the model lacks, as when Llama's list was given for Phi-3.
  if (stored) std::erase_if(targets, [&](const auto& target) { return !is_known(target); });
  for (const std::string& target : targets) {
    if (!is_known(target) || is_among(target, convolutions)) refuse_target(target);
  }
  // A stored list also matches the tower's layers. Sorting keeps it distinct from the default.
  if (config().images && targets == lora_options::all_projections()) std::ranges::sort(targets);
}

BERTH_OUT_OF_LINE void model_weights::check_adapted_layers(const lora_options& lora,
                                                           const peft_adapter& adapter) const {
  using namespace detail;
  for (const auto& [name, spec] : *specs_) {
    const std::string module = adapter_name(config(), module_of(name));
    if ((spec.role == tensor_role::projection && lora.covers(module)) ||
        (spec.role == tensor_role::router && lora.covers(module + ".weight")))
      adapter.require_module(module, spec.extents, options_of(lora, module).rank);
  }
  for (const std::string& module : adapter.modules()) {
    const bool known = contains(hub_name(module) + ".weight") || expert_modules_->contains(module);
    if (!known || rank_factor(lora, adapter_name(config(), module)) == 0) refuse_target(module);
  }
}

BERTH_OUT_OF_LINE void model_weights::check_adapted_experts(const lora_options& lora,
                                                            const peft_adapter* adapter) const {
  using namespace detail;
  for (const std::string& target : lora.targets) {
    require(lora.dropout == 0 || !target.ends_with(".weight"),
            "decoder: an adapter on a router cannot drop out, as in peft; leave out the dropout");
  }
  std::set<int> factors;
  for (const auto& [module, extents] : *expert_modules_) {
    if (rank_factor(lora, module) == 0) continue;
    if (module.ends_with("gate_up_proj")) factors.insert(rank_factor(lora, module));
    require(factors.size() <= 1,
            "decoder: peft gives all experts' gate_up_proj one rank, so target either that, or "
            "gate_proj and up_proj, in every layer");
    require(lora.dropout == 0,
            "decoder: an adapter on experts cannot drop out, as in peft; leave out the dropout, or "
            "target only the attention");
    if (adapter != nullptr) adapter->require_module(module, extents, options_of(lora, module).rank);
  }
}

BERTH_OUT_OF_LINE void model_weights::check_saved_modules(const lora_options& lora,
                                                          const peft_adapter* adapter) const {
  using namespace detail;
  const tensor_names& names = config().names;
  const std::string only = text("; berth trains and replaces only ", last_part(names.embedding),
                                " and ", last_part(names.head), " whole");
  for (const std::string& module : lora.modules_to_save) {
    require(lora_options::matches(hub_name(module), names.embedding) ||
                lora_options::matches(module, names.head),
            "decoder: modules_to_save lists '", printable(module), "'", only);
  }
  if (adapter == nullptr) return;
  const shape extents{vocabulary(adapter), config().hidden};
  for (const std::string& name : adapter->saved_weights()) {
    require(name == embedding_name(config()) || name == head_name(config()),
            "decoder: the adapter stores ", printable(name), only);
    require(adapter->shape_of(name) == extents, "decoder: the adapter's ", name, " has shape ",
            adapter->shape_of(name), ", not ", extents);
  }
  const bool stays_tied =
      config().tied && (lora.modules_to_save.empty() || lora.ensure_weight_tying);
  require(extents[0] == config().vocabulary || stays_tied || adapter->saved_weights().size() == 2,
          "decoder: the adapter changes the vocabulary from ", config().vocabulary, " to ",
          extents[0], ", but does not store both the embedding and the head");
}

BERTH_OUT_OF_LINE std::int64_t model_weights::vocabulary(const peft_adapter* adapter) const {
  if (adapter == nullptr) adapter = own_adapter();
  for (const std::string& name : {detail::embedding_name(config()), detail::head_name(config())}) {
    if (adapter != nullptr && adapter->saves(name) && adapter->shape_of(name).rank() == 2)
      return adapter->shape_of(name)[0];
  }
  return config().vocabulary;
}

BERTH_OUT_OF_LINE std::map<std::string, shape> model_weights::tensor_shapes() const {
  return detail::shapes_in(*specs_);
}

BERTH_OUT_OF_LINE bool model_weights::contains(const std::string& name) const {
  return specs_->contains(name);
}

BERTH_OUT_OF_LINE const detail::tensor_spec& model_weights::spec_of(const std::string& name) const {
  const auto found = specs_->find(name);
  detail::require<std::out_of_range>(found != specs_->end(),
                                     "model_weights: the model has no tensor ", name);
  return found->second;
}

BERTH_OUT_OF_LINE const shape& model_weights::shape_of(const std::string& name) const {
  return spec_of(name).extents;
}

BERTH_OUT_OF_LINE bool model_weights::is_quantized(const std::string& name) const {
  using detail::tensor_role;
  const auto found = specs_->find(name);
  if (found == specs_->end()) return source_ && source_->is_quantized(stored_name(name));
  const tensor_role role = found->second.role;
  if (role == tensor_role::plain || role == tensor_role::router) return false;
  if (stack_layout(name)) return true;
  if (source_) return source_->is_quantized(stored_name(name));
  return quantize_ && quantize_ != quant_format::mxfp4 && detail::may_be_quantized(role);
}

BERTH_OUT_OF_LINE std::optional<detail::quant_layout> model_weights::stack_layout(
    const std::string& name) const {
  using namespace detail;
  const auto format = source_ ? source_->options().quantize : quantize_;
  if (!format || !contains(name) || spec_of(name).role != tensor_role::stack ||
      (source_ && source_->is_quantized(stored_name(name))))
    return std::nullopt;
  const shape extents = spec_of(name).packed_extents();
  if (!source_ && format == quant_format::mxfp4) {
    require(extents[2] % 32 == 0, "model_weights: MXFP4 needs inputs in multiples of 32, but ",
            name, " has ", extents[2]);
    return fp4_layout(*format, extents, dtype::bf16);
  }
  return fresh_layout(*format, axes(extents, 1, 3)).with_extents(extents);
}

BERTH_OUT_OF_LINE std::size_t model_weights::bytes_on_device(const std::string& name,
                                                             dtype type) const {
  if (const auto layout = stack_layout(name)) return layout->bytes();
  if (source_ && (is_quantized(name) || !contains(name)))
    return source_->bytes_on_device(stored_name(name), type);
  if (quantize_ && is_quantized(name))
    return detail::fresh_layout(*quantize_, shape_of(name)).bytes();
  return static_cast<std::size_t>(shape_of(name).elements() * detail::size_of(type));
}

BERTH_OUT_OF_LINE detail::weight_data model_weights::read(detail::device& place, dtype type,
                                                          const std::string& name,
                                                          bool as_weight) const {
  using namespace detail;
  const bool packed = as_weight && is_quantized(name);
  if (contains(name) && spec_of(name).role == tensor_role::stack)
    return read_stack(place, type, name, packed);
  if (source_) return load_erased(*source_, stored_name(name), place, type, packed);
  const tensor_spec& spec = spec_of(name);
  const array values =
      spec.initial ? filled(place, type, spec.extents, *spec.initial)
                   : random_array(place, type, spec.extents, seed_for(seed_, name), true, 0, 0.02F);
  if (packed && quantize_) return {{}, quantize_array(values, *quantize_)};
  return {values, nullptr};
}

BERTH_OUT_OF_LINE std::vector<detail::weight_data> model_weights::read_rows(
    const std::vector<detail::device*>& places, const std::vector<detail::region>& rows, dtype type,
    const std::string& name, bool as_weight) const {
  using namespace detail;
  const bool packed = as_weight && is_quantized(name);
  if (source_) {
    std::vector<i64> sizes;
    if (!is_quantized(name))
      std::ranges::transform(rows, std::back_inserter(sizes), &region::count);
    return load_parts(*source_, stored_name(name), places, type, 0, sizes, packed);
  }
  std::vector<weight_data> shards;
  for (const region& own : rows) {
    const array values =
        random_array(*places[shards.size()], type, {own.count, own.whole[1]}, seed_for(seed_, name),
                     true, 0, 0.02F, own.first * own.whole[1]);
    shards.push_back(packed && quantize_ ? weight_data{{}, quantize_array(values, *quantize_)}
                                         : weight_data{values, nullptr});
  }
  return shards;
}

BERTH_OUT_OF_LINE detail::weight_data model_weights::read_stack(detail::device& place, dtype type,
                                                                const std::string& name,
                                                                bool packed) const {
  using namespace detail;
  const tensor_spec& spec = spec_of(name);
  const auto layout = stack_layout(name);
  if (source_) {
    const std::string stored = stored_name(name);
    if (const auto format = source_->options().quantize; format && layout && packed)
      return {{}, quantize_stack(*source_, stored, place, *format, spec.inputs_first)};
    weight_data own = load_erased(*source_, stored, place, type, packed);
    if (!packed && spec.inputs_first && source_->is_quantized(stored))
      own.plain = as_dense(transposed(own.plain.value, 1, 2));
    return own;
  }
  const auto matrix_at = [&](i64 i) -> weight_data {
    const u64 seed = seed_for(seed_, text(name, ".", i));
    const shape extents = axes(spec.packed_extents(), 1, 3);
    weight_data own;
    if (layout && layout->format == quant_format::mxfp4)
      own.packed = random_mxfp4(place, layout->matrix(), seed);
    else
      own.plain = random_array(place, type, extents, seed, true, 0, 0.02F);
    if (packed) return {{}, own.packed ? own.packed : quantize_array(own.plain.value, *quantize_)};
    return {spec.inputs_first ? transposed(own.values(type)) : own.values(type), nullptr};
  };
  return stacked_weights(spec.extents[0], matrix_at, [&](i64 /*index*/) { return name; });
}

BERTH_OUT_OF_LINE detail::layer_source model_weights::source_on(detail::device& place, dtype type,
                                                                decoder_options resolved) const {
  using namespace detail;
  const auto reader = [&place, type, this](const std::string& name, const tensor_spec& spec) {
    require(shape_of(name) == spec.extents, "layer_loader: ", name, " has shape ", shape_of(name),
            ", not ", spec.extents);
    return read(place, type, name, may_be_quantized(spec.role) || spec.role == tensor_role::head);
  };
  return {place,    type,
          config(), std::move(resolved),
          reader,   [this](const std::string& name) { return contains(name); }};
}

}  // namespace berth
