// Opening a checkpoint, and reading its tensors.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/io/detail/catalog.hpp>
#include <berth/io/detail/fingerprint.hpp>
#include <berth/io/detail/folder.hpp>
#include <berth/io/detail/quantized_parts.hpp>
#include <berth/io/detail/repack.hpp>

#include <set>

namespace berth {
namespace detail {

/// What the copies of a `checkpoint` share.
struct checkpoint_state {
  load_options options;
  std::filesystem::path folder;
  nlohmann::json config;
  open_shards shards;
  catalog entries;
  bool has_adapter = false;
  std::size_t total = 0;
  std::mutex mutex;  // for what follows, and for calls of `options.progress`
  std::size_t done = 0;
  std::set<const catalog_entry*> counted;

  BERTH_LAZY const catalog_entry& find(std::string_view name) const {
    const auto found = entries.find(name);
    require_of(folder, found != entries.end(), "there is no tensor ", name);
    return found->second;
  }

  BERTH_LAZY std::optional<quant_layout> layout_of(const catalog_entry& entry) const {
    const std::string_view name = entry.main.name;
    const auto format = options.quantize;
    if (entry.layout || !format || entry.main.shape.rank() != 2 || !name.ends_with(".weight"))
      return entry.layout;
    for (const char* kept : {"embed", "lm_head", "wte.", "wpe."}) {
      if (name.find(kept) != std::string_view::npos) return std::nullopt;
    }
    return fresh_layout(*format, entry.main.shape);
  }

  BERTH_LAZY read_listener listener_for(const catalog_entry& entry) {
    const std::scoped_lock lock(mutex);
    if (!options.progress || !counted.insert(&entry).second) return nullptr;
    return [this](std::size_t bytes) {
      const std::scoped_lock held(mutex);
      options.progress(done += bytes, total);
    };
  }

  BERTH_LAZY shared_quantized read_stored(device& place, const catalog_entry& entry) {
    const auto listener = listener_for(entry);
    if (entry.packed_as != packing::as_stored) {
      const shape& whole = entry.extents();
      const auto parts = read_repacked({&place}, entry, *entry.layout, {{whole, 0, 0, whole[0]}});
      if (listener) listener(entry.file_bytes());
      return parts[0];
    }
    const auto read = [&](const stored_tensor& part, dtype type) {
      return part ? read_array(place, type, part, listener) : array{};
    };
    auto q = std::make_shared<quantized_data>(*entry.layout);
    q->codes = read(entry.main.as_bytes(), dtype::u8);  // whatever type the file labels them with
    q->scales = read(entry.scales, q->scale_type());
    q->levels = read(entry.levels, dtype::f32);
    q->scale_levels = read(entry.scale_levels, dtype::f32);
    q->outer_scales = read(entry.outer_scales, dtype::f32);
    return q;
  }
};

/// Quantizes a few rows at a time, so the plain matrix never has to fit on the device.
BERTH_LAZY inline shared_quantized quantized_while_read(device& place, const quant_layout& layout,
                                                        const stored_tensor& from,
                                                        const read_listener& listener) {
  const dtype stored = dtype_named(from.dtype).value_or(dtype::f32);
  return quantized_from(place, layout, quantized_piece, [&](i64 first, i64 count) {
    return read_array(place, stored, from.rows(first, count), listener);
  });
}

}  // namespace detail

BERTH_OUT_OF_LINE checkpoint::checkpoint(const std::filesystem::path& folder, load_options options)
    : state_(std::make_shared<detail::checkpoint_state>()) {
  state_->options = std::move(options);
  state_->folder = detail::model_folder(folder);
  const auto path = state_->folder / "config.json";
  // Without a config, first report an unsupported weight format: that error is more useful.
  if (!detail::is_present(path)) detail::open_weights(state_->shards, state_->folder, {});
  state_->config = detail::read_json_file(path);
  auto settings = detail::read_quant_config(state_->config, path);
  detail::open_weights(state_->shards, state_->folder, state_->config);
  state_->has_adapter = detail::is_present(state_->folder / "adapter_config.json");
  state_->entries =
      detail::cataloguer(std::move(state_->shards.tensors), std::move(settings)).run();
  for (const auto& [name, entry] : state_->entries) state_->total += entry.file_bytes();
}

BERTH_OUT_OF_LINE const nlohmann::json& checkpoint::config() const { return state_->config; }

BERTH_OUT_OF_LINE const std::filesystem::path& checkpoint::folder() const { return state_->folder; }

BERTH_OUT_OF_LINE const load_options& checkpoint::options() const { return state_->options; }

BERTH_OUT_OF_LINE bool checkpoint::has_adapter() const { return state_->has_adapter; }

BERTH_OUT_OF_LINE std::vector<std::filesystem::path> checkpoint::files() const {
  std::vector<std::filesystem::path> out;
  out.reserve(state_->shards.files.size());
  for (const auto& [name, shard] : state_->shards.files) out.push_back(shard.file.path());
  return out;
}

BERTH_OUT_OF_LINE std::vector<std::string> checkpoint::names() const {
  std::vector<std::string> out;
  out.reserve(state_->entries.size());
  for (const auto& [name, entry] : state_->entries) out.emplace_back(name);
  return out;
}

BERTH_OUT_OF_LINE bool checkpoint::contains(std::string_view name) const {
  return state_->entries.contains(name);
}

BERTH_OUT_OF_LINE shape checkpoint::shape_of(std::string_view name) const {
  return state_->find(name).extents();
}

BERTH_OUT_OF_LINE bool checkpoint::is_quantized(std::string_view name) const {
  return state_->layout_of(state_->find(name)).has_value();
}

BERTH_OUT_OF_LINE int checkpoint::bits(std::string_view name) const {
  return state_->layout_of(state_->find(name)).value_or(detail::quant_layout{}).bits();
}

BERTH_OUT_OF_LINE bool checkpoint::blank_bias(std::string_view name) const {
  const std::string matrix = detail::text(name.substr(0, name.rfind('.')), ".weight");
  return name.ends_with(".bias") && contains(matrix) && state_->find(matrix).zeros &&
         state_->find(name).main.raw().find_first_not_of('\0') == std::string::npos;
}

BERTH_OUT_OF_LINE std::size_t checkpoint::bytes_on_device(std::string_view name, dtype type) const {
  if (const auto layout = state_->layout_of(state_->find(name))) return layout->bytes();
  return static_cast<std::size_t>(shape_of(name).elements() * detail::size_of(type));
}

BERTH_OUT_OF_LINE std::uint64_t checkpoint::fingerprint(std::string_view name) const {
  const detail::catalog_entry& entry = state_->find(name);
  detail::u64 hash = detail::scramble(hash_whole(entry.main));
  for (const auto* part : {&entry.scales, &entry.zeros, &entry.group_of, &entry.global_scale})
    hash += *part ? hash_whole(*part) : 0;
  return hash;
}

BERTH_OUT_OF_LINE std::uint64_t checkpoint::sample_fingerprint() const {
  // A sum, so that the order of the files does not matter.
  detail::u64 sum = detail::hash_json(0, state_->config);
  for (const auto& [file, shard] : state_->shards.files) {
    for (const auto& [name, entry] : shard.header.entries)
      sum += detail::hash_sample({entry, &shard, name});
  }
  return sum;
}

BERTH_OUT_OF_LINE void checkpoint::scan(
    const std::function<bool(std::string_view, std::string_view)>& visit, int part,
    int parts) const {
  detail::require(part >= 0 && part < parts, "scan: there is no part ", part, " among ", parts);
  std::vector<std::size_t> sizes(static_cast<std::size_t>(parts));
  std::string buffer(std::size_t{1} << 18, '\0');
  for (const auto& [file, shard] : state_->shards.files) {
    for (const auto& [name, entry] : shard.header.entries) {
      const detail::stored_tensor stored{entry, &shard, name};
      const auto smallest = std::ranges::min_element(sizes);
      *smallest += stored.bytes;
      if (smallest - sizes.begin() != part) continue;
      for (std::size_t at = 0; at < stored.bytes; at += buffer.size()) {
        const std::size_t count = std::min(buffer.size(), stored.bytes - at);
        stored.read(buffer.data(), at, count);
        if (!visit(name, {buffer.data(), count})) return;
      }
    }
  }
}

BERTH_OUT_OF_LINE detail::array checkpoint::read_values(detail::device& place, dtype type,
                                                        std::string_view name) const {
  const detail::catalog_entry& entry = state_->find(name);
  if (!entry.layout)
    return detail::read_array(place, type, entry.main, state_->listener_for(entry));
  detail::require(detail::is_floating(type), "load: ", name,
                  " is quantized, so load it as f32, bf16 or f16, not as ", type);
  return detail::dequantized(*state_->read_stored(place, entry), type);
}

BERTH_OUT_OF_LINE detail::weight_data checkpoint::read_weight(detail::device& place, dtype type,
                                                              std::string_view name) const {
  const detail::catalog_entry& entry = state_->find(name);
  const auto layout = state_->layout_of(entry);
  if (!layout) return {read_values(place, type, name), nullptr};
  if (entry.layout) return {{}, state_->read_stored(place, entry)};
  return {{},
          detail::quantized_while_read(place, *layout, entry.main, state_->listener_for(entry))};
}

BERTH_OUT_OF_LINE detail::shared_quantized checkpoint::read_stack(detail::device& place,
                                                                  std::string_view name,
                                                                  quant_format format,
                                                                  bool inputs_first) const {
  using namespace detail;
  const catalog_entry& entry = state_->find(name);
  const auto listener = state_->listener_for(entry);
  std::vector<shared_quantized> matrices;
  for (i64 i = 0; i < entry.main.shape[0]; ++i) {
    stored_tensor own = entry.main.rows(i, 1);
    own.shape = axes(own.shape, 1, 3);
    matrices.push_back(
        inputs_first
            ? quantize_array(transposed(read_array(place, dtype::f32, own, listener)), format)
            : quantized_while_read(place, fresh_layout(format, own.shape), own, listener));
  }
  return stack_of(std::move(matrices));
}

BERTH_OUT_OF_LINE std::vector<detail::weight_data> checkpoint::read_parts(
    const std::vector<detail::device*>& places, dtype type, std::string_view name, int axis,
    const std::vector<std::int64_t>& sizes, bool as_weight) const {
  using namespace detail;
  const catalog_entry& entry = state_->find(name);
  const auto layout = as_weight ? state_->layout_of(entry) : entry.layout;
  require(!layout || is_floating(type), "load: ", name,
          " is quantized, so load it as f32, bf16 or f16, not as ", type);
  const auto step_of = sizes.empty() ? default_shard_step : shard_alignment;
  const i64 step = layout ? step_of(name, *layout, axis) : 1;
  const auto regions = regions_of(name, entry.extents(), axis, places.size(), sizes, step);
  const auto listener = state_->listener_for(entry);
  const bool repacks = entry.layout && entry.packed_as != packing::as_stored;
  const auto repacked = repacks ? read_repacked(places, entry, *entry.layout, regions)
                                : std::vector<shared_quantized>{};
  const auto scales = entry.layout && !repacks ? plain_scales(entry) : std::vector<float>{};
  std::vector<weight_data> parts;
  for (const region& own : regions) {
    device& place = *places[parts.size()];
    weight_data& part = parts.emplace_back();
    if (entry.layout) {
      part.packed = repacks ? repacked[parts.size() - 1]
                            : read_quantized_part(place, entry, own, scales, listener);
      if (!as_weight) part = {dequantized(*part.packed, type), nullptr};
    } else if (const stored_tensor cut = entry.main.cut(own); layout) {
      part.packed = quantized_while_read(place, fresh_layout(*state_->options.quantize, cut.shape),
                                         cut, listener);
    } else {
      part.plain = read_array(place, type, cut, listener);
    }
  }
  if (listener && entry.layout) listener(entry.file_bytes() - (repacks ? 0 : entry.main.bytes));
  return parts;
}

}  // namespace berth
