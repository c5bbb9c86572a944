// A model's config.json: what every decoder takes from it, and the means for a family to read it.
#pragma once

#include <berth/base/error.hpp>
#include <berth/io/detail/json_fwd.hpp>
#include <berth/io/image.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace berth {

/// Rotary position embedding, with any scaling applied.
struct rope_settings {
  std::vector<float> frequencies{};  ///< [head size / 2]
  float scale = 1;                   ///< multiplies the turned q and k, as YaRN does
  /// If positions have a time, a row and a column: how many of the frequencies each one takes.
  std::vector<std::int64_t> sections{};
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
  float logit_softcap = 0;  ///< 0 for none
  rope_settings rope{};
  std::optional<rope_settings> window_rope{};  ///< of blocks with a window, if theirs differs
  std::vector<std::optional<std::int64_t>> windows{};  ///< of each block; empty for none
  std::int64_t experts = 0;                            ///< in a block that has them
  double router_loss = 0;  ///< the weight that config.json gives their auxiliary loss
  std::optional<image_settings> images{};  ///< of a family with a tower
  /// The most tokens of a sequence, or 0 if config.json does not say: `max_position_embeddings`, or
  /// what YaRN stretches the original context to, if that is more.
  std::int64_t context = 0;

  std::optional<std::int64_t> window_of(int block) const {
    return windows.empty() ? std::nullopt : windows.at(static_cast<std::size_t>(block));
  }
};

/// Where `config_reader::rope` looks.
struct rope_keys {
  /// For a model with one RoPE for each kind of block: "full_attention" or "sliding_attention".
  const char* layer_type = nullptr;
  const char* theta = "rope_theta";  ///< the key at the top level
  double default_theta = 10000;
  /// The family's plain RoPE obeys `partial_rotary_factor` too, so any but 1 is refused.
  bool may_be_partial = false;
  /// For a family whose positions have three axes: `mrope_section`, if that is absent.
  std::vector<std::int64_t> default_sections{};
};

/// Reads the keys of a JSON object, which must outlive it. A bad value throws a `file_error` that
/// names the file and the key. A key that is absent or null gives `otherwise`.
class config_reader {
 public:
  explicit config_reader(const nlohmann::json& object, std::filesystem::path path = "config.json")
      : object_(&object), path_(std::move(path)) {}

  bool has(const char* key) const;     ///< and it is not null
  bool active(const char* key) const;  ///< and it is not null, false, 0 or empty

  /// Without `otherwise`, the key is required.
  double positive(const char* key, std::optional<double> otherwise = {}) const;
  /// A whole number from `least` to 2^24.
  std::int64_t count(const char* key, std::optional<std::int64_t> otherwise = {},
                     std::int64_t least = 1) const;
  /// A list of whole numbers, which is empty by default.
  std::vector<std::int64_t> counts(const char* key) const;
  /// For a key that null switches off, and that has a default only when it is absent.
  std::optional<double> positive_or_off(const char* key, std::optional<double> if_absent) const;
  bool flag(const char* key, bool otherwise = false) const;
  std::string text(const char* key, const std::string& otherwise = {}) const;
  config_reader section(const char* key) const;

  /// Throws "KEY is VALUE" and the complaint, unless `fine`.
  void check(bool fine, const char* key, const std::string& complaint) const;
  /// Throws that berth does not implement the key's value.
  void refuse_if(bool asked_for, const char* key) const;

  /// The sizes, the context, the norms' epsilon, tying and the padding id. An absent key takes its
  /// value from `defaults`, where heads or a head size of 0 follow from the others. It refuses the
  /// settings that no decoder implements, such as `attention_dropout`.
  decoder_config common(decoder_config defaults = {}) const;

  /// From `rope_parameters`, or `rope_scaling` and `rope_theta`: plain, linear, Llama 3's or YaRN.
  rope_settings rope(std::int64_t head_size, const rope_keys& keys = {}) const;

  /// Each block's window, from `sliding_window` and `layer_types`. Without the latter, `slides`
  /// tells which blocks have one.
  std::vector<std::optional<std::int64_t>> windows(std::int64_t blocks,
                                                   std::optional<std::int64_t> if_absent,
                                                   const std::function<bool(int)>& slides) const;

  /// `settings` with the normalisation of the image processor that lies beside the file, if any:
  /// that in processor_config.json, or else in preprocessor_config.json.
  image_settings images(image_settings settings) const;

 private:
  const nlohmann::json& value(const char* key) const;

  const nlohmann::json* object_;
  std::filesystem::path path_;
};

namespace detail {

/// A multimodal model may keep a key of its decoder in `text_config`. The outer key wins.
const nlohmann::json& text_setting(const nlohmann::json& config, const char* key);
/// Sets the key at both levels.
void set_text_setting(nlohmann::json& config, const char* key, const nlohmann::json& value);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/config.inl>
#endif
