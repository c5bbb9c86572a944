// Matching a model's tensors with a checkpoint's, and reading or writing them.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/io/detail/json.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/nn/model_file.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <set>

namespace berth::detail {

/// The slots that are one tensor, each with its name in the checkpoint.
using tied_slots = std::vector<std::pair<std::string, const model_slot*>>;

inline bool has_value(const model_slot& slot) { return slot.held.plain || slot.held.packed; }

inline bool are_tied(const model_slot& a, const model_slot& b) {
  return is_same_tensor(a.held.plain, b.held.plain) ||
         (a.held.packed && a.held.packed == b.held.packed) ||
         (a.member != nullptr && a.member == b.member);
}

/// A list of parameters has each part of a sharded tensor by itself, one after another.
BERTH_LAZY inline std::vector<model_slot> with_parts_joined(const std::vector<model_slot>& slots) {
  std::vector<model_slot> all;
  std::optional<u64> open;
  for (const model_slot& slot : slots) {
    const auto& origin = slot.held.plain.origin;
    const leaf_part* part = !slot.distributed && origin ? origin->part.get() : nullptr;
    if (part == nullptr || open != part->parameter) all.push_back(slot);
    open = part != nullptr ? std::optional(part->parameter) : std::nullopt;
    if (part == nullptr) continue;
    std::optional<distributed_slot>& joined = all.back().distributed;
    if (!joined) joined = distributed_slot{.places = {}, .axis = part->axis, .whole = part->whole};
    joined->parts.push_back(slot.held);
  }
  return all;
}

BERTH_LAZY inline std::vector<tied_slots> group_slots(const char* operation,
                                                      const std::vector<model_slot>& slots,
                                                      const model_file_options& options) {
  std::vector<tied_slots> groups;
  std::map<std::string, const model_slot*> owners;
  for (const model_slot& slot : slots) {
    std::string name = options.rename ? options.rename(slot.path) : slot.path;
    require(!name.empty(), operation,
            ": a tensor has no name; give a prefix, or put it in a struct");
    const model_slot& owner = *owners.emplace(name, &slot).first->second;
    require(&owner == &slot || are_tied(owner, slot), operation, ": ", owner.path, " and ",
            slot.path, " are two tensors, but both are named ", name);
    auto group = std::find_if(groups.begin(), groups.end(), [&](const tied_slots& known) {
      return are_tied(*known[0].second, slot);
    });
    if (group == groups.end()) group = groups.emplace(group);
    group->emplace_back(std::move(name), &slot);
  }
  return groups;
}

/// "; the checkpoint lacks a, b and 3 more (...)", or nothing.
BERTH_LAZY inline std::string listed_names(const char* what, const std::vector<std::string>& names,
                                           const char* option) {
  constexpr std::size_t most_shown = 8;
  if (names.empty()) return {};
  std::string out = text("; ", what);
  for (std::size_t i = 0; i < smaller(names.size(), most_shown); ++i)
    out += text(i == 0 ? " " : ", ", printable(names[i]));
  if (names.size() > most_shown) out += text(" and ", names.size() - most_shown, " more");
  return text(out, " (rename them, or set ", option, ")");
}

/// Throws unless the tensor `name` can be read into `slot`. The group is read from `first`.
BERTH_LAZY inline void check_slot(const model_slot& slot, const checkpoint& source,
                                  const std::string& name, const std::string& first) {
  const auto& folder = source.folder();
  if (has_value(slot)) {
    require_of(folder, slot.extents() == source.shape_of(name), name, " has the shape ",
               source.shape_of(name), ", but the model's has ", slot.extents());
  }
  require_of(folder, name == first || source.fingerprint(name) == source.fingerprint(first), first,
             " and ", name, " differ, but are one tensor in the model; give each its own");
  require_of(folder, slot.takes_plain || source.is_quantized(name), name,
             " is not quantized, but the model's is; make the member a weight<T, D>");
  if (slot.held.plain) {
    require(!slot.held.plain.origin || slot.held.plain.origin->leaf, "load_model: ", name,
            " is not a leaf; move a model with transfer_trainable");
    require_distinct_elements("load_model", slot.held.plain.value);
  } else {
    require(slot.member != nullptr, "load_model: ", name,
            " is const, and has no elements to overwrite; pass a model that is not const");
  }
}

/// One with a value keeps its axis and its sizes.
BERTH_LAZY inline void read_distributed(const tied_slots& group, const checkpoint& source,
                                        const std::string& name, bool trainable) {
  const model_slot& slot = *group[0].second;
  const distributed_slot& distributed = *slot.distributed;
  const bool overwrites = static_cast<bool>(slot.held.plain);
  const bool as_weight = slot.takes_packed && !overwrites;
  std::vector<device*> places(std::max(distributed.parts.size(), distributed.places.size()));
  for (std::size_t i = 0; i < places.size(); ++i)
    places[i] =
        distributed.parts.empty() ? &distributed.places[i]() : &distributed.parts[i].place();
  std::vector<weight_data> parts;
  if (distributed.axis) {
    std::vector<i64> sizes;
    sizes.reserve(distributed.parts.size());
    for (const weight_data& part : distributed.parts)
      sizes.push_back(part.extents()[*distributed.axis]);
    if (sizes.empty() && distributed.wanted_sizes) sizes = distributed.wanted_sizes();
    const int axis = axis_of("load_model", source.shape_of(name), *distributed.axis);
    parts = load_parts(source, name, places, slot.type, axis, sizes, as_weight);
  } else {
    if (overwrites) places.resize(1);  // the other copies follow the first
    for (device* place : places)
      parts.push_back(load_erased(source, name, *place, slot.type, false));
  }
  for (std::size_t i = 0; overwrites && i < parts.size(); ++i)
    copy_into(distributed.parts[i].plain.value, parts[i].plain.value);
  for (const auto& [alias, tied] : group) {
    if (!overwrites && tied->member != nullptr && tied->distributed)
      tied->distributed->assign(tied->member, parts, distributed.axis.value_or(0),
                                trainable && is_floating(slot.type));
  }
}

BERTH_LAZY inline void read_slots(const tied_slots& group, const checkpoint& source,
                                  const std::string& name, bool trainable) {
  const model_slot& slot = *group[0].second;
  if (slot.distributed) return read_distributed(group, source, name, trainable);
  if (const array& target = slot.held.plain.value) {
    copy_into(target, load_erased(source, name, target.place(), slot.type, false).plain.value);
    return;
  }
  weight_data data = load_erased(source, name, slot.place(), slot.type, slot.takes_packed);
  if (data.plain && trainable && is_floating(slot.type)) data.plain = make_leaf(data.plain.value);
  for (const auto& [alias, tied] : group) {
    if (tied->assign != nullptr) tied->assign(tied->member, weight_data(data));
  }
}

BERTH_OUT_OF_LINE load_report load_slots(const std::vector<model_slot>& slots,
                                         const checkpoint& source,
                                         const model_file_options& options) {
  const std::vector<model_slot> joined = with_parts_joined(slots);
  const std::vector<tied_slots> groups = group_slots("load_model", joined, options);
  load_report report;
  std::set<std::string> used;
  std::vector<std::pair<const tied_slots*, std::string>> reads;
  for (const tied_slots& group : groups) {
    std::string first;
    for (const auto& [name, slot] : group) {
      if (!source.contains(name)) continue;
      if (first.empty()) first = name;
      check_slot(*slot, source, name, first);
      used.insert(name);
    }
    const auto& [name, slot] = group[0];
    if (!first.empty())
      reads.emplace_back(&group, first);
    else if (!slot->optional || has_value(*slot))
      report.missing.push_back(name);
  }
  for (std::string& name : source.names()) {
    if (!used.contains(name)) report.unused.push_back(std::move(name));
  }

  std::string mismatches;
  if (!options.allow_missing)
    mismatches += listed_names("the checkpoint lacks", report.missing, "allow_missing");
  if (!options.allow_unused)
    mismatches += listed_names("the model lacks", report.unused, "allow_unused");
  require_of(source.folder(), mismatches.empty(), "the names do not match", mismatches);
  for (const auto& [group, name] : reads) read_slots(*group, source, name, options.trainable);
  return report;
}

BERTH_OUT_OF_LINE void save_slots(const std::filesystem::path& folder,
                                  const std::vector<model_slot>& slots,
                                  const nlohmann::json& config, const model_file_options& options) {
  require(config.is_object(), "save_model: the config is ", config.type_name(),
          ", not a JSON object; give nlohmann::json::object() if there is none");
  safetensors_writer writer;
  writer.set_metadata("format", "pt");
  const std::vector<model_slot> joined = with_parts_joined(slots);
  for (const tied_slots& group : group_slots("save_model", joined, options)) {
    const auto& [name, slot] = group[0];
    require(!slot->held.packed, "save_model: ", name,
            " is quantized; dequantize it, or save only parameters(model)");
    if (!slot->held.plain) continue;
    if (!slot->distributed || !slot->distributed->axis) {
      add_erased(writer, name, slot->held.plain.value);
      continue;
    }
    std::vector<array> parts;
    for (const weight_data& part : slot->distributed->parts) parts.push_back(part.plain.value);
    add_joined(writer, name, parts, slot->extents(), *slot->distributed->axis);
  }
  nlohmann::json plain_config = config;
  plain_config.erase("quantization_config");
  const std::string config_text = plain_config.dump(2) + "\n";

  std::error_code problem;
  std::filesystem::create_directories(folder, problem);
  require_of(folder, !problem, "cannot make this folder: ", problem.message());
  // Written first and committed last, so that a failure leaves an earlier checkpoint's pair as it
  // was.
  output_file config_file(folder / "config.json");
  config_file.write(config_text);
  writer.save(folder / "model.safetensors");
  config_file.commit();
}

}  // namespace berth::detail
