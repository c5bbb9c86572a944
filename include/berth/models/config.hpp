// A model's config.json: the settings that all decoders share, and a family's reader of it.
#pragma once

#include <berth/base/error.hpp>
#include <berth/io/detail/json_fwd.hpp>
#include <berth/io/image.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace berth {

/// Rotary position embedding (RoPE), with any scaling applied.
struct rope_settings {
  /// [rotary size / 2]. With partial RoPE, the rotary size is less than the head size.
  std::vector<float> frequencies{};
  float scale = 1;  ///< multiplies the rotated channels of q and k, as YaRN and LongRoPE do
  /// M-RoPE: how many of the frequencies the time, the row and the column each take.
  std::vector<std::int64_t> sections{};
  /// LongRoPE: a sequence of more than `original_context` tokens uses these frequencies instead.
  std::vector<float> long_frequencies{};
  std::int64_t original_context = 0;  ///< 0 without LongRoPE
};

/// What a model's modules are called, without ".weight".
struct tensor_names {
  std::string embedding = "model.embed_tokens";
  std::string blocks = "model.layers";  ///< is followed by a block's index
  std::string final_norm = "model.norm";
  std::string head = "lm_head";

  /// The decoder is the text model of a multimodal one. config.json may then describe towers, and
  /// adapters have "model.language_model." in place of "model.". A tower implies it.
  bool multimodal = false;
  /// Pairs of a prefix of the names above, and what the checkpoint's files have in its place.
  std::vector<std::pair<std::string, std::string>> stored_prefixes{};
  /// Prefixes of stored tensors that the decoder does not load. A saved model keeps them.
  std::vector<std::string> unused_prefixes{};
};

/// How a multimodal checkpoint holds its text model; see `config_reader::read_wrapper`.
struct wrapper_layout {
  std::vector<std::string> towers{};  ///< the prefixes of the tensors that text does not need
  std::string decoder = "model.language_model.";  ///< what the files have in place of "model."
  std::string head = "lm_head.";
  bool tied = true;  ///< the default of the outer `tie_word_embeddings`
};

/// A multimodal model of which only the text model is loaded.
struct wrapper_config {
  std::string model_type;
  /// The placeholders of "image", "video" and "audio". A sequence that has one is refused.
  std::vector<std::pair<std::string, std::int64_t>> tokens{};
};

/// What `decoder` needs to know of a model. A family's `config` is this, or derives from it.
struct decoder_config {
  std::int64_t vocabulary = 0, hidden = 0, intermediate = 0, blocks = 0;
  std::int64_t heads = 0, key_value_heads = 0, head_size = 0;
  float norm_epsilon = 1e-6F;
  float norm_offset = 0;  ///< the final norm scales by this plus its weight
  bool tied = false;      ///< the head is the embedding
  std::optional<std::int64_t> padding_id{};
  float embedding_scale = 1;
  float logit_scale = 1;    ///< multiplies the logits, before any softcap
  float logit_softcap = 0;  ///< 0 for none
  rope_settings rope{};
  std::optional<rope_settings> window_rope{};  ///< of sliding-window blocks, if theirs differs
  std::vector<std::optional<std::int64_t>> windows{};  ///< of each block; empty for none
  std::int64_t experts = 0;                            ///< in a block that has them
  double router_loss = 0;  ///< the weight that config.json gives their auxiliary loss
  std::optional<image_settings> images{};  ///< of a family with a tower
  /// The most tokens of a sequence, or 0 if config.json does not say: `max_position_embeddings`, or
  /// what YaRN stretches the original context to, if that is more.
  std::int64_t context = 0;
  tensor_names names{};
  std::optional<wrapper_config> wrapper{};

  BERTH_LAZY std::optional<std::int64_t> window_of(int block) const {
    return windows.empty() ? std::nullopt : windows.at(static_cast<std::size_t>(block));
  }
};

/// Options of `config_reader::rope`.
struct rope_keys {
  /// For a model with one RoPE for each kind of block: "full_attention" or "sliding_attention".
  const char* layer_type = nullptr;
  const char* theta = "rope_theta";  ///< the key at the top level
  double default_theta = 10000;
  /// The family's attention rotates only the share `partial_rotary_factor` of each head.
  bool may_be_partial = false;
  /// For a family whose positions have three axes: `mrope_section`, if that is absent.
  std::vector<std::int64_t> default_sections{};
  /// Unless it is 0, a layer type without parameters has proportional RoPE of this share.
  double default_proportion = 0;
  double default_share = 1;  ///< of `partial_rotary_factor`, with `may_be_partial`
};

/// Reads the keys of a JSON object, which must outlive it. A bad value throws a `file_error` that
/// names the file and the key. A key that is absent or null gives `otherwise`.
class config_reader {
 public:
  BERTH_LAZY explicit config_reader(const nlohmann::json& object,
                                    std::filesystem::path path = "config.json")
      : object_(&object), path_(std::move(path)) {}

  BERTH_LAZY bool has(const char* key) const;     ///< present and not null
  BERTH_LAZY bool active(const char* key) const;  ///< present and not null, false, 0 or empty

  /// Without `otherwise`, the key is required.
  BERTH_LAZY double positive(const char* key, std::optional<double> otherwise = {}) const;
  /// A whole number from `least` to 2^24.
  BERTH_LAZY std::int64_t count(const char* key, std::optional<std::int64_t> otherwise = {},
                                std::int64_t least = 1) const;
  /// A list of whole numbers, which is empty by default.
  BERTH_LAZY std::vector<std::int64_t> counts(const char* key) const;
  /// A list of exactly `size` positive numbers.
  BERTH_LAZY std::vector<double> positives(const char* key, std::int64_t size) const;
  /// For a key that null switches off, and that has a default only when it is absent.
  BERTH_LAZY std::optional<double> positive_or_off(const char* key,
                                                   std::optional<double> if_absent) const;
  BERTH_LAZY bool flag(const char* key, bool otherwise = false) const;
  BERTH_LAZY std::string text(const char* key, const std::string& otherwise = {}) const;
  BERTH_LAZY config_reader section(const char* key) const;

  /// Throws "KEY is VALUE" and the complaint, unless `fine`.
  BERTH_LAZY void check(bool fine, const char* key, const std::string& complaint) const;
  /// Throws that berth does not implement the key's value.
  BERTH_LAZY void refuse_if(bool asked_for, const char* key) const;

  /// The sizes, the context, the norms' epsilon, tying and the padding id. An absent key takes its
  /// value from `defaults`, where heads or a head size of 0 follow from the others. It refuses the
  /// settings that no decoder implements, such as `attention_dropout`, and also
  /// `per_layer_config` unless the family `reads_blocks` with `of_block`.
  BERTH_LAZY decoder_config common(decoder_config defaults = {}, bool reads_blocks = false) const;

  /// The block's entry in `per_layer_config`, which may be empty. Refuses any key but the `known`.
  BERTH_LAZY config_reader of_block(int index, const std::vector<std::string>& known) const;

  /// The keys of a multimodal model's decoder: `text_config`, or without that, this object.
  BERTH_LAZY config_reader text_config() const {
    return has("text_config") ? section("text_config") : *this;
  }

  /// Makes `config`, which was read from `text_config()`, the text model of this multimodal
  /// checkpoint. Without a `text_config`, it only marks the towers' tensors as unused.
  BERTH_LAZY void read_wrapper(decoder_config& config, const wrapper_layout& layout) const;

  /// From `rope_parameters`, or `rope_scaling` and `rope_theta`: plain, linear, Llama 3's, YaRN,
  /// LongRoPE or proportional.
  BERTH_LAZY rope_settings rope(std::int64_t head_size, const rope_keys& keys = {}) const;

  /// Whether each block is of the `type` in `layer_types`, and not of one of the `others`. Without
  /// that key, `otherwise` tells.
  BERTH_LAZY std::vector<bool> blocks_of_type(std::int64_t blocks, const std::string& type,
                                              const std::vector<std::string>& others,
                                              const std::function<bool(int)>& otherwise) const;

  /// Each block's window, from `sliding_window` and `layer_types`. Without the latter, `slides`
  /// tells which blocks have one.
  BERTH_LAZY std::vector<std::optional<std::int64_t>> windows(
      std::int64_t blocks, std::optional<std::int64_t> if_absent,
      const std::function<bool(int)>& slides) const;

  /// `settings` with the normalisation of the image processor that lies beside the file, if any:
  /// that in processor_config.json, or else in preprocessor_config.json.
  BERTH_LAZY image_settings images(image_settings settings) const;

 private:
  BERTH_LAZY const nlohmann::json& value(const char* key) const;
  BERTH_LAZY void check_architectures() const;

  const nlohmann::json* object_;
  std::filesystem::path path_;
};

/// An error message if a sequence has images, or a placeholder token, for which the model has no
/// tower. Otherwise empty.
BERTH_LAZY std::string problem_with_media(const decoder_config& config,
                                          std::span<const std::int32_t> ids, bool has_images);

namespace detail {

/// A multimodal model may keep a key of its decoder in `text_config`. The outer key wins.
BERTH_LAZY const nlohmann::json& text_setting(const nlohmann::json& config, const char* key);
/// Sets the key at both levels.
BERTH_LAZY void set_text_setting(nlohmann::json& config, const char* key,
                                 const nlohmann::json& value);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/config.inl>
#endif
