// Where a Llama's weights come from: a checkpoint, or a seed.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/models/llama_config.hpp>
#include <berth/tensor/create.hpp>

namespace berth {
namespace detail {

/// A seed of its own for each name, the same on every machine.
inline u64 seed_for(u64 seed, std::string_view name) {
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

/// A checkpoint may say that its head is tied and yet store one of its own, which then counts, as
/// it does in transformers.
inline nlohmann::json config_as_stored(const checkpoint& source) {
  const char* head = "lm_head.weight";
  const char* embedding = "model.embed_tokens.weight";
  nlohmann::json config = source.config();
  if (member(config, "tie_word_embeddings") == true && source.contains(head) &&
      source.contains(embedding) && source.fingerprint(head) != source.fingerprint(embedding))
    config["tie_word_embeddings"] = false;
  return config;
}

}  // namespace detail

class llama_weights {
 public:
  /// Throws a `file_error` unless the checkpoint has exactly the tensors that its configuration
  /// implies.
  llama_weights(checkpoint source)
      : json_(detail::config_as_stored(source)),
        config_(parse_llama_config(json_, source.folder() / "config.json")),
        shapes_(config_.tensor_shapes()),
        source_(std::move(source)) {
    using detail::require_of;
    for (const auto& [name, extents] : shapes_) {
      require_of(source_->folder(), source_->contains(name), "the tensor ", name, " is missing");
      require_of(source_->folder(), source_->shape_of(name) == extents, name, " has shape ",
                 source_->shape_of(name), ", but config.json implies ", extents);
    }
    for (const std::string& name : source_->names()) {
      // Some checkpoints repeat a tied head, and old ones store RoPE's frequencies.
      require_of(
          source_->folder(),
          contains(name) || name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq"),
          "the tensor ", detail::printable(name),
          " belongs to no part of the model that config.json describes");
    }
  }

  /// Random weights, as transformers initialises them, for the model of this config.json.
  llama_weights(nlohmann::json config, std::uint64_t seed,
                std::optional<quant_format> quantize = {})
      : json_(std::move(config)),
        config_(parse_llama_config(json_)),
        shapes_(config_.tensor_shapes()),
        seed_(seed),
        quantize_(quantize) {}

  const llama_config& config() const { return config_; }
  const nlohmann::json& config_json() const { return json_; }

  /// Nothing for random weights.
  const std::optional<checkpoint>& source() const { return source_; }

  bool contains(const std::string& name) const { return shapes_.contains(name); }
  const shape& shape_of(const std::string& name) const { return shapes_.at(name); }

  bool is_quantized(const std::string& name) const {
    return source_ ? source_->is_quantized(name) : quantize_ && name.ends_with("_proj.weight");
  }

  /// What `load_weight` with elements of `type` will occupy.
  std::size_t bytes_on_device(const std::string& name, dtype type) const {
    if (source_) return source_->bytes_on_device(name, type);
    if (is_quantized(name)) return detail::fresh_layout(*quantize_, shape_of(name)).bytes();
    return static_cast<std::size_t>(shape_of(name).elements() * detail::size_of(type));
  }

  template <Floating T, Device D>
  [[gnu::noinline]] tensor<T, D> load(const std::string& name) const {
    if (source_) return source_->load<T, D>(name);
    if (shape_of(name).rank() == 1)
      return full<T, D>(shape_of(name), name.ends_with(".bias") ? 0 : 1);
    return random_normal<T, D>(shape_of(name), detail::seed_for(seed_, name), 0, 0.02F);
  }

  template <Floating T, Device D>
  [[gnu::noinline]] weight<T, D> load_weight(const std::string& name) const {
    if (source_) return source_->load_weight<T, D>(name);
    if (is_quantized(name)) return quantize(load<T, D>(name), *quantize_);
    return load<T, D>(name);
  }

 private:
  nlohmann::json json_;
  llama_config config_;
  std::map<std::string, shape> shapes_;
  std::optional<checkpoint> source_;
  std::uint64_t seed_ = 0;
  std::optional<quant_format> quantize_;
};

}  // namespace berth
