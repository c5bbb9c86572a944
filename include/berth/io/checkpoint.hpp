// Loads a Hugging Face checkpoint, each tensor straight onto the device that uses it.
#pragma once

#include <berth/io/catalog.hpp>
#include <berth/io/folder.hpp>
#include <berth/quant/weight.hpp>

#include <set>

namespace berth {

struct load_options {
  /// Makes `load_weight` quantize plain matrices, other than embeddings and `lm_head`.
  std::optional<quant_format> quantize{};
  /// Is called as data is read, with the bytes read so far and those of all tensors. A tensor that
  /// is loaded again counts once.
  std::function<void(std::size_t done, std::size_t total)> progress{};
};

/// A folder with config.json and safetensors files, plain or quantized. Tensors go by their plain
/// names, such as "model.layers.0.mlp.up_proj.weight". Several threads may load at once. Copies
/// share the open files.
class checkpoint {
 public:
  /// Reads the headers and checks the whole checkpoint, but loads no tensor. Throws `file_error`.
  explicit checkpoint(const std::filesystem::path& folder, load_options options = {})
      : state_(std::make_shared<state>()) {
    state_->options = std::move(options);
    state_->folder = detail::model_folder(folder);
    const auto path = state_->folder / "config.json";
    // A foreign format is the more useful thing to report, and it may show in either place.
    if (!detail::is_present(path)) detail::open_weights(state_->shards, state_->folder);
    state_->config = detail::read_json_file(path);
    auto settings = detail::parse_quant_config(state_->config, path);
    detail::open_weights(state_->shards, state_->folder);
    state_->entries =
        detail::cataloguer(std::move(state_->shards.tensors), std::move(settings)).run();
    for (const auto& [name, entry] : state_->entries) state_->total += entry.file_bytes();
  }

  const nlohmann::json& config() const { return state_->config; }
  const std::filesystem::path& folder() const { return state_->folder; }

  /// The safetensors files.
  std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> out;
    out.reserve(state_->shards.files.size());
    for (const auto& [name, shard] : state_->shards.files) out.push_back(shard.file.path());
    return out;
  }

  /// In alphabetical order, without the scales and tables of quantized weights.
  std::vector<std::string> names() const {
    std::vector<std::string> out;
    out.reserve(state_->entries.size());
    for (const auto& [name, entry] : state_->entries) out.emplace_back(name);
    return out;
  }

  bool contains(std::string_view name) const { return state_->entries.contains(name); }
  shape shape_of(std::string_view name) const { return find(name).extents(); }

  /// Whether `load_weight` gives a quantized weight: as stored, or because of the options.
  bool is_quantized(std::string_view name) const { return layout_of(find(name)).has_value(); }

  /// What `load_weight` with elements of `type` will occupy. Reads no data.
  std::size_t bytes_on_device(std::string_view name, dtype type) const {
    if (const auto layout = layout_of(find(name))) return layout->bytes();
    return static_cast<std::size_t>(shape_of(name).elements() * detail::size_of(type));
  }

  /// A hash of the tensor as it is stored, the same in every release. Reads its bytes.
  std::uint64_t fingerprint(std::string_view name) const {
    const detail::catalog_entry& entry = find(name);
    return detail::scramble(entry.main.hash()) + (entry.scales ? entry.scales.hash() : 0);
  }

  /// The values as `T`, dequantized if they are stored quantized. Touches no device but `D`.
  template <Element T, Device D>
  tensor<T, D> load(std::string_view name) const {
    return detail::access::make<T, D>(read_values(detail::device_for<D>(), dtype_of<T>, name));
  }

  /// A layer's matrix, which stays quantized if it is stored so. Touches no device but `D`.
  template <Floating T, Device D>
  weight<T, D> load_weight(std::string_view name) const {
    return detail::access::typed<weight<T, D>>(
        read_weight(detail::device_for<D>(), dtype_of<T>, name));
  }

 private:
  struct state {
    load_options options;
    std::filesystem::path folder;
    nlohmann::json config;
    detail::open_shards shards;
    detail::catalog entries;
    std::size_t total = 0;
    std::mutex mutex;  // for what follows, and for calls of `options.progress`
    std::size_t done = 0;
    std::set<const detail::catalog_entry*> counted;
  };

  const detail::catalog_entry& find(std::string_view name) const {
    const auto found = state_->entries.find(name);
    detail::require_of(folder(), found != state_->entries.end(), "there is no tensor ", name);
    return found->second;
  }

  std::optional<detail::quant_layout> layout_of(const detail::catalog_entry& entry) const {
    const std::string_view name = entry.main.name;
    const auto format = state_->options.quantize;
    if (entry.layout || !format || entry.main.shape.rank() != 2 || !name.ends_with(".weight"))
      return entry.layout;
    for (const char* kept : {"embed", "lm_head", "wte.", "wpe."}) {
      if (name.find(kept) != std::string_view::npos) return std::nullopt;
    }
    return detail::fresh_layout(*format, entry.main.shape);
  }

  detail::read_listener listener_for(const detail::catalog_entry& entry) const {
    const std::scoped_lock lock(state_->mutex);
    if (!state_->options.progress || !state_->counted.insert(&entry).second) return nullptr;
    return [shared = state_.get()](std::size_t bytes) {
      const std::scoped_lock held(shared->mutex);
      shared->options.progress(shared->done += bytes, shared->total);
    };
  }

  detail::shared_quantized read_stored(detail::device& place,
                                       const detail::catalog_entry& entry) const {
    const auto listener = listener_for(entry);
    const auto read = [&](const detail::stored_tensor& part, dtype type) {
      return part ? detail::read_array(place, type, part, listener) : detail::array{};
    };
    auto q = std::make_shared<detail::quantized_data>(*entry.layout);
    q->codes = read(entry.main.as_bytes(), dtype::u8);  // whatever type the file labels them with
    q->scales = read(entry.scales, q->nested() ? dtype::u8 : dtype::f32);
    q->levels = read(entry.levels, dtype::f32);
    q->scale_levels = read(entry.scale_levels, dtype::f32);
    q->outer_scales = read(entry.outer_scales, dtype::f32);
    return q;
  }

  [[gnu::noinline]] detail::array read_values(detail::device& place, dtype type,
                                              std::string_view name) const {
    const detail::catalog_entry& entry = find(name);
    if (!entry.layout) return detail::read_array(place, type, entry.main, listener_for(entry));
    detail::require(detail::is_floating(type), "load: ", name,
                    " is quantized, so load it as f32, bf16 or f16, not as ", type);
    return detail::dequantized(*read_stored(place, entry), type);
  }

  [[gnu::noinline]] detail::weight_data read_weight(detail::device& place, dtype type,
                                                    std::string_view name) const {
    const detail::catalog_entry& entry = find(name);
    const auto layout = layout_of(entry);
    if (!layout) return {read_values(place, type, name), nullptr};
    if (entry.layout) return {{}, read_stored(place, entry)};
    // A few rows at a time, so the plain matrix never has to fit.
    const auto listener = listener_for(entry);
    const dtype stored = detail::dtype_named(entry.main.dtype).value_or(dtype::f32);
    return {
        {},
        detail::quantized_from(place, *layout, 1 << 20, [&](detail::i64 first, detail::i64 count) {
          return detail::read_array(place, stored, entry.main.rows(first, count), listener);
        })};
  }

  std::shared_ptr<state> state_;
};

}  // namespace berth
