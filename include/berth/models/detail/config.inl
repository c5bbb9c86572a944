// Reading config.json, with the defaults and the precedence of transformers 5.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/config.hpp>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace berth {
namespace detail {

BERTH_LAZY inline std::vector<double> plain_frequencies(std::int64_t head_size, double theta) {
  std::vector<double> frequencies;
  for (std::int64_t i = 0; i < head_size; i += 2)
    frequencies.push_back(
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_size)));
  return frequencies;
}

/// Frequencies with fewer than `low` rotations in the original context are divided by `factor`,
/// those with more than `high` are kept, and those between are interpolated.
struct rope_stretch {
  double factor, context, low, high;

  /// Llama 3 interpolates linearly in the number of rotations.
  BERTH_LAZY void by_rotations(std::vector<double>& frequencies) const {
    for (double& frequency : frequencies) {
      const double rotations = context * frequency / (2 * std::numbers::pi);
      frequency *= keeping(
          rotations <= low ? 0 : (rotations >= high ? 1 : (rotations - low) / (high - low)));
    }
  }

  /// YaRN interpolates linearly in the index. With `whole_ends`, the ramp's ends are integers.
  BERTH_LAZY void by_index(std::vector<double>& frequencies, double theta, bool whole_ends) const {
    const auto half = static_cast<double>(frequencies.size());
    const auto index_of = [&](double rotations) {
      return half * std::log(context / (2 * std::numbers::pi * rotations)) / std::log(theta);
    };
    const double first = std::max(whole_ends ? std::floor(index_of(high)) : index_of(high), 0.0);
    const double last =
        std::min(whole_ends ? std::ceil(index_of(low)) : index_of(low), 2 * half - 1);
    const double width = last == first ? 1e-3 : last - first;
    for (std::size_t i = 0; i < frequencies.size(); ++i)
      frequencies[i] *= keeping(1 - std::clamp((static_cast<double>(i) - first) / width, 0.0, 1.0));
  }

  /// YaRN's correction for the flatter attention of a longer context.
  double temperature(double strength) const {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor);
  }

  double keeping(double share) const { return share + (1 - share) / factor; }
};

BERTH_OUT_OF_LINE const nlohmann::json& text_setting(const nlohmann::json& config,
                                                     const char* key) {
  const nlohmann::json& outer = member(config, key);
  return outer.is_null() ? member(member(config, "text_config"), key) : outer;
}

BERTH_OUT_OF_LINE void set_text_setting(nlohmann::json& config, const char* key,
                                        const nlohmann::json& value) {
  config[key] = value;
  if (member(config, "text_config").is_object()) config["text_config"][key] = value;
}

}  // namespace detail

BERTH_OUT_OF_LINE const nlohmann::json& config_reader::value(const char* key) const {
  return detail::member(*object_, key);
}

BERTH_OUT_OF_LINE bool config_reader::has(const char* key) const { return !value(key).is_null(); }

BERTH_OUT_OF_LINE bool config_reader::active(const char* key) const {
  return !detail::inactive(value(key));
}

BERTH_OUT_OF_LINE void config_reader::check(bool fine, const char* key,
                                            const std::string& complaint) const {
  if (fine) return;
  detail::require_of(path_, false, key, " is ",
                     has(key) ? detail::printable(value(key).dump()) + complaint : "missing");
}

BERTH_OUT_OF_LINE void config_reader::refuse_if(bool asked_for, const char* key) const {
  check(!asked_for, key, ", which berth does not implement");
}

BERTH_OUT_OF_LINE double config_reader::positive(const char* key,
                                                 std::optional<double> otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  check(value(key).is_number() && value(key) > 0, key, ", not a positive number");
  return value(key).get<double>();
}

BERTH_OUT_OF_LINE std::int64_t config_reader::count(const char* key,
                                                    std::optional<std::int64_t> otherwise,
                                                    std::int64_t least) const {
  if (!has(key) && otherwise) return *otherwise;
  const double number = value(key).is_number() ? value(key).get<double>() : NAN;
  check(number == std::floor(number) && number >= static_cast<double>(least) && number <= 1 << 24,
        key, ", not a whole number of a plausible size");
  return static_cast<std::int64_t>(number);
}

BERTH_OUT_OF_LINE std::vector<std::int64_t> config_reader::counts(const char* key) const {
  std::vector<std::int64_t> all;
  for (const nlohmann::json& entry : value(key)) {
    check(value(key).is_array() && entry.is_number_integer(), key, ", not a list of whole numbers");
    all.push_back(entry.get<std::int64_t>());
  }
  return all;
}

BERTH_OUT_OF_LINE std::vector<double> config_reader::positives(const char* key,
                                                               std::int64_t size) const {
  const nlohmann::json& list = value(key);
  check(list.is_array() && std::ssize(list) == size &&
            std::all_of(list.begin(), list.end(),
                        [](const auto& each) { return each.is_number() && each > 0; }),
        key, detail::text(", not a list of ", size, " positive numbers"));
  return list.get<std::vector<double>>();
}

BERTH_OUT_OF_LINE std::optional<double> config_reader::positive_or_off(
    const char* key, std::optional<double> if_absent) const {
  if (!object_->contains(key)) return if_absent;
  return has(key) ? std::optional(positive(key)) : std::nullopt;
}

BERTH_OUT_OF_LINE bool config_reader::flag(const char* key, bool otherwise) const {
  if (!has(key)) return otherwise;
  check(value(key).is_boolean(), key, ", not true or false");
  return value(key).get<bool>();
}

BERTH_OUT_OF_LINE std::string config_reader::text(const char* key,
                                                  const std::string& otherwise) const {
  if (!has(key)) return otherwise;
  check(value(key).is_string(), key, ", not a string");
  return std::string(detail::string_in(value(key)));
}

BERTH_OUT_OF_LINE config_reader config_reader::section(const char* key) const {
  check(!has(key) || value(key).is_object(), key, ", not an object");
  return config_reader(value(key), path_);
}

BERTH_OUT_OF_LINE void config_reader::check_architectures() const {
  for (const nlohmann::json& entry : value("architectures")) {
    const std::string_view name = detail::string_in(entry);
    refuse_if(name.find("For") != std::string_view::npos && !name.ends_with("ForCausalLM") &&
                  !name.ends_with("ForConditionalGeneration"),
              "architectures");
  }
}

BERTH_OUT_OF_LINE config_reader
config_reader::of_block(int index, const std::vector<std::string>& known) const {
  const char* key = "per_layer_config";
  const config_reader all = section(key);
  for (const auto& entry : all.object_->items()) {
    const std::string& name = entry.key();  // may have leading zeros
    const std::size_t zeros = std::min(name.find_first_not_of('0'), name.size() - 1);
    if (name.empty() || name.substr(zeros) != std::to_string(index)) continue;
    config_reader own = all.section(name.c_str());
    for (const auto& setting : own.object_->items())
      refuse_if(std::ranges::count(known, setting.key()) == 0, key);
    return own;
  }
  return all.section("none");
}

BERTH_OUT_OF_LINE void config_reader::read_wrapper(decoder_config& config,
                                                   const wrapper_layout& layout) const {
  tensor_names& names = config.names;
  names.unused_prefixes.insert(names.unused_prefixes.end(), layout.towers.begin(),
                               layout.towers.end());
  if (!has("text_config")) return;
  check_architectures();
  names.multimodal = true;
  names.stored_prefixes = {{"model.", layout.decoder}, {"lm_head.", layout.head}};
  config.tied = flag("tie_word_embeddings", layout.tied);
  wrapper_config& wrapper = config.wrapper.emplace(wrapper_config{text("model_type")});
  for (const std::string medium : {"image", "video", "audio"}) {
    for (const std::string& key : {medium + "_token_id", medium + "_token_index"}) {
      if (has(key.c_str())) wrapper.tokens.emplace_back(medium, count(key.c_str(), {}, 0));
    }
  }
}

BERTH_OUT_OF_LINE std::string problem_with_media(const decoder_config& config,
                                                 std::span<const std::int32_t> ids,
                                                 bool has_images) {
  if (config.images) return "";
  if (!config.wrapper) return has_images ? "the sequence has images, but the model takes none" : "";
  const auto because_of = [&](const std::string& what) {
    return detail::text("the sequence has ", what, ", but berth runs only the text model of ",
                        detail::printable(config.wrapper->model_type), ", without its towers");
  };
  if (has_images) return because_of("images");
  for (const auto& [medium, token] : config.wrapper->tokens) {
    if (std::ranges::count(ids, token) > 0)
      return because_of(detail::text("the ", medium, " token ", token));
  }
  return "";
}

BERTH_OUT_OF_LINE decoder_config config_reader::common(decoder_config defaults,
                                                       bool reads_blocks) const {
  check_architectures();
  refuse_if(active("attention_dropout"), "attention_dropout");
  refuse_if(!reads_blocks && active("per_layer_config"), "per_layer_config");
  refuse_if(value("is_causal") == false, "is_causal");

  decoder_config out = std::move(defaults);
  const auto read_size = [&](const char* key, std::int64_t& size, std::int64_t most = 1 << 24) {
    if (object_->contains(key) || size == 0) size = count(key);
    check(size <= most, key, detail::text("; the limit is ", most));
  };
  read_size("vocab_size", out.vocabulary);
  read_size("hidden_size", out.hidden);
  read_size("intermediate_size", out.intermediate);
  read_size("num_hidden_layers", out.blocks, 4096);
  read_size("num_attention_heads", out.heads, 4096);
  // The default GQA group must divide the heads; otherwise transformers would fail too.
  if (object_->contains("num_key_value_heads") || out.key_value_heads == 0 ||
      out.heads % out.key_value_heads != 0)
    out.key_value_heads = count("num_key_value_heads", out.heads);
  check(out.heads % out.key_value_heads == 0, "num_key_value_heads",
        ", which does not divide num_attention_heads");
  out.head_size = count("head_dim", out.head_size > 0 ? out.head_size : out.hidden / out.heads);
  detail::require_of(path_, out.head_size % 2 == 0 && out.head_size > 0 && out.head_size <= 1 << 16,
                     "head_dim is ", out.head_size, ", but RoPE needs an even one, of 2 to 65536");
  out.norm_epsilon = static_cast<float>(positive("rms_norm_eps", out.norm_epsilon));
  out.context = count("max_position_embeddings", out.context, 0);
  const config_reader scaling =
      section(active("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (scaling.text("rope_type", scaling.text("type")) == "yarn") {
    const char* key = "original_max_position_embeddings";
    const double original = positive(key, scaling.positive(key, static_cast<double>(out.context)));
    const double stretched = std::min(original * scaling.positive("factor", 1), 0x1p30);
    out.context = std::max(out.context, static_cast<std::int64_t>(stretched));
  }
  out.tied = flag("tie_word_embeddings", out.tied);
  if (object_->contains("pad_token_id")) out.padding_id.reset();
  if (value("pad_token_id").is_number_integer()) {
    const auto id = value("pad_token_id").get<std::int64_t>();
    out.padding_id = id < 0 ? id + out.vocabulary : id;  // PyTorch counts those from the end
  }
  return out;
}

BERTH_OUT_OF_LINE rope_settings config_reader::rope(std::int64_t head_size,
                                                    const rope_keys& keys) const {
  // `rope_scaling` replaces a single RoPE's parameters, but only amends those of full attention.
  const bool scaled = active("rope_scaling") && (keys.layer_type == nullptr ||
                                                 keys.layer_type == std::string("full_attention"));
  const char* source = scaled ? "rope_scaling" : "rope_parameters";
  nlohmann::json merged = *section(source).object_;
  if (keys.layer_type != nullptr) {
    merged = *section("rope_parameters").section(keys.layer_type).object_;
    if (merged.is_null() && keys.default_proportion > 0)
      merged = {{"rope_type", "proportional"}, {"partial_rotary_factor", keys.default_proportion}};
    if (merged.is_null()) merged = {{"rope_type", "default"}};
    if (scaled) merged.update(value(source));
  }
  const config_reader own(merged, path_);
  std::string kind = own.text("rope_type", own.text("type", "default"));
  std::vector<std::int64_t> sections = keys.default_sections;
  if (!sections.empty()) {
    if (kind == "mrope") kind = "default";
    if (own.has("mrope_section")) sections = own.counts("mrope_section");
    own.check(sections.size() == 3 && std::ranges::min(sections) >= 0 &&
                  std::accumulate(sections.begin(), sections.end(), 0.0) * 2 ==
                      static_cast<double>(head_size),
              "mrope_section", detail::text(", not three numbers that add up to ", head_size / 2));
    own.refuse_if(own.active("mrope_interleaved"), "mrope_interleaved");
  }
  if (kind == "su") kind = "longrope";  // its name in the first Phi-3 checkpoints
  const bool long_rope = kind == "longrope" && keys.layer_type == nullptr;
  refuse_if(own.has("short_factor") != long_rope || own.has("full_attention") ||
                (!long_rope && kind != "default" && kind != "linear" && kind != "llama3" &&
                 kind != "yarn" && kind != "proportional"),
            source);
  std::int64_t rotary_size = head_size;
  if (kind != "proportional" && (kind != "default" || keys.may_be_partial)) {
    const char* key = "partial_rotary_factor";
    const config_reader& level = own.has(key) ? own : *this;
    const double share = level.positive(key, keys.default_share);
    level.refuse_if(share != 1 && !keys.may_be_partial, key);
    rotary_size = static_cast<std::int64_t>(std::min(share, 2.0) * static_cast<double>(head_size));
    level.check(rotary_size >= 2 && rotary_size <= head_size && rotary_size % 2 == 0, key,
                detail::text(", which gives no even part of a head of ", head_size));
  }

  const double theta = own.positive("rope_theta", positive(keys.theta, keys.default_theta));
  std::vector<double> frequencies = detail::plain_frequencies(rotary_size, theta);
  rope_settings out{.sections = std::move(sections)};
  const auto original_context = [&] {
    const char* key = "original_max_position_embeddings";
    if (keys.layer_type == nullptr && has(key)) return positive(key);
    return own.has(key) ? own.positive(key) : positive("max_position_embeddings");
  };
  const auto factor = [&] {
    return own.has("factor") ? own.positive("factor")
                             : positive("max_position_embeddings") / original_context();
  };
  double scale = 1;
  if (kind == "linear") {
    for (double& frequency : frequencies) frequency /= own.positive("factor");
  } else if (kind == "proportional") {
    // The pairs and the exponents are those of a whole head, but only the first pairs rotate.
    const char* key = "partial_rotary_factor";
    const double share = own.positive(key, positive(key, 1));
    own.check(share <= 1, key, ", which is more than 1");
    for (double& frequency : frequencies) frequency /= own.positive("factor", 1);
    const auto rotated = static_cast<std::ptrdiff_t>(share * static_cast<double>(head_size) / 2);
    std::fill(frequencies.begin() + rotated, frequencies.end(), 0.0);
  } else if (kind == "llama3") {
    detail::rope_stretch{.factor = own.positive("factor"),
                         .context = original_context(),
                         .low = own.positive("low_freq_factor"),
                         .high = own.positive("high_freq_factor")}
        .by_rotations(frequencies);
  } else if (kind == "yarn") {
    const detail::rope_stretch yarn{
        .factor = factor(),
        .context = original_context(),
        .low = own.active("beta_slow") ? own.positive("beta_slow") : 1,
        .high = own.active("beta_fast") ? own.positive("beta_fast") : 32};
    yarn.by_index(
        frequencies, theta,
        section(keys.layer_type == nullptr ? source : "rope_parameters").flag("truncate", true));
    scale =
        own.positive("attention_factor", own.active("mscale") && own.active("mscale_all_dim")
                                             ? yarn.temperature(own.positive("mscale")) /
                                                   yarn.temperature(own.positive("mscale_all_dim"))
                                             : yarn.temperature(1));
  } else if (long_rope) {
    const double original = std::clamp(original_context(), 2.0, 0x1p30);
    const auto short_factors = own.positives("short_factor", rotary_size / 2);
    const auto long_factors = own.positives("long_factor", rotary_size / 2);
    for (std::size_t i = 0; i < frequencies.size(); ++i) {
      out.long_frequencies.push_back(static_cast<float>(frequencies[i] / long_factors[i]));
      frequencies[i] /= short_factors[i];
    }
    out.original_context = static_cast<std::int64_t>(original);
    const double growth = std::log(std::max(factor(), 1.0)) / std::log(original);
    scale = own.positive("attention_factor", std::sqrt(1 + growth));
  }
  out.scale = static_cast<float>(scale);
  for (const double frequency : frequencies)
    out.frequencies.push_back(static_cast<float>(frequency));
  return out;
}

BERTH_OUT_OF_LINE std::vector<bool> config_reader::blocks_of_type(
    std::int64_t blocks, const std::string& type, const std::vector<std::string>& others,
    const std::function<bool(int)>& otherwise) const {
  const nlohmann::json& types = value("layer_types");
  check(types.is_null() || (types.is_array() && std::ssize(types) == blocks), "layer_types",
        detail::text(", not a list with an entry for each of the ", blocks, " blocks"));
  std::vector<bool> all(static_cast<std::size_t>(blocks));
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::string own(types.is_null() ? "" : detail::string_in(types[i]));
    refuse_if(!types.is_null() && own != type && std::ranges::count(others, own) == 0,
              "layer_types");
    all[i] = types.is_null() ? otherwise(static_cast<int>(i)) : own == type;
  }
  return all;
}

BERTH_OUT_OF_LINE std::vector<std::optional<std::int64_t>> config_reader::windows(
    std::int64_t blocks, std::optional<std::int64_t> if_absent,
    const std::function<bool(int)>& slides) const {
  const std::vector<bool> sliding =
      blocks_of_type(blocks, "sliding_attention", {"full_attention", "attention"}, slides);
  std::vector<std::optional<std::int64_t>> all(sliding.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!sliding[i]) continue;
    if (!object_->contains("sliding_window")) all[i] = if_absent;
    if (has("sliding_window")) all[i] = count("sliding_window");
    check(all[i] || !has("layer_types"), "sliding_window", "");
  }
  return all;
}

BERTH_OUT_OF_LINE image_settings config_reader::images(image_settings settings) const {
  using namespace detail;
  if (!path_.has_parent_path()) return settings;  // the configuration is no file
  const auto contents_of = [](const std::filesystem::path& path) {
    return exists(symlink_status(path)) ? read_json_file(path) : nlohmann::json();
  };
  std::filesystem::path path = path_.parent_path() / "processor_config.json";
  const nlohmann::json outer = contents_of(path);
  nlohmann::json contents = member(outer, "image_processor");
  if (contents.is_null()) contents = contents_of(path.replace_filename("preprocessor_config.json"));
  const config_reader file(contents, path);
  const auto read = [&](const char* key, std::array<float, 3>& channels, bool positive) {
    const nlohmann::json& given = file.value(key);
    for (std::size_t c = 0; c < 3 && !given.is_null(); ++c) {
      const nlohmann::json& own = given.is_array() && given.size() == 3 ? given[c] : given;
      file.check(own.is_number() && (!positive || own > 0), key,
                 positive ? ", not three positive numbers" : ", not three numbers");
      channels[c] = own.get<float>();
    }
  };
  read("image_mean", settings.mean, false);
  read("image_std", settings.deviation, true);
  const bool normalizes = file.flag("do_normalize", true);
  const auto stretch = static_cast<float>(
      255 * (file.flag("do_rescale", true) ? file.positive("rescale_factor", 1.0 / 255) : 1));
  for (std::size_t c = 0; c < 3; ++c) {
    settings.mean[c] = (normalizes ? settings.mean[c] : 0) / stretch;
    settings.deviation[c] = (normalizes ? settings.deviation[c] : 1) / stretch;
  }
  return settings;
}

}  // namespace berth
