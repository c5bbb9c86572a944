// Checking a checkpoint against its configuration.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/io/detail/json.hpp>
#include <berth/models/llama_weights.hpp>

namespace berth {
namespace detail {

BERTH_OUT_OF_LINE u64 seed_for(u64 seed, std::string_view name) {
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

BERTH_OUT_OF_LINE llama_weights::llama_weights(checkpoint source)
    : json_(std::make_shared<nlohmann::json>(detail::config_as_stored(source))),
      config_(parse_llama_config(*json_, source.folder() / "config.json")),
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
    require_of(source_->folder(),
               contains(name) || name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq"),
               "the tensor ", detail::printable(name),
               " belongs to no part of the model that config.json describes");
  }
}

BERTH_OUT_OF_LINE llama_weights::llama_weights(nlohmann::json config, std::uint64_t seed,
                                               std::optional<quant_format> quantize)
    : json_(std::make_shared<nlohmann::json>(std::move(config))),
      config_(parse_llama_config(*json_)),
      shapes_(config_.tensor_shapes()),
      seed_(seed),
      quantize_(quantize) {}

BERTH_OUT_OF_LINE bool llama_weights::contains(const std::string& name) const {
  return shapes_.contains(name);
}

BERTH_OUT_OF_LINE const shape& llama_weights::shape_of(const std::string& name) const {
  const auto found = shapes_.find(name);
  detail::require<std::out_of_range>(found != shapes_.end(),
                                     "llama_weights: the model has no tensor ", name);
  return found->second;
}

BERTH_OUT_OF_LINE bool llama_weights::is_quantized(const std::string& name) const {
  return source_ ? source_->is_quantized(name) : quantize_ && name.ends_with("_proj.weight");
}

BERTH_OUT_OF_LINE std::size_t llama_weights::bytes_on_device(const std::string& name,
                                                             dtype type) const {
  if (source_) return source_->bytes_on_device(name, type);
  if (is_quantized(name)) return detail::fresh_layout(*quantize_, shape_of(name)).bytes();
  return static_cast<std::size_t>(shape_of(name).elements() * detail::size_of(type));
}

}  // namespace berth
