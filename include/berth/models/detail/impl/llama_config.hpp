// A model's tensors, and reading config.json.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/llama_config.hpp>

#include <numbers>

namespace berth {

BERTH_OUT_OF_LINE std::map<std::string, shape> llama_config::linear_shapes() const {
  const std::int64_t queries = heads * head_size;
  const std::int64_t keys = key_value_heads * head_size;
  return {{"self_attn.q_proj", {queries, hidden}},   {"self_attn.k_proj", {keys, hidden}},
          {"self_attn.v_proj", {keys, hidden}},      {"self_attn.o_proj", {hidden, queries}},
          {"mlp.gate_proj", {intermediate, hidden}}, {"mlp.up_proj", {intermediate, hidden}},
          {"mlp.down_proj", {hidden, intermediate}}};
}

BERTH_OUT_OF_LINE std::map<std::string, shape> llama_config::tensor_shapes() const {
  std::map<std::string, shape> all{{"model.embed_tokens.weight", {vocabulary, hidden}},
                                   {"model.norm.weight", {hidden}}};
  if (!tied) all["lm_head.weight"] = {vocabulary, hidden};
  for (std::int64_t block = 0; block < blocks; ++block) {
    const std::string prefix = block_name(block) + ".";
    for (const auto& [name, extents] : linear_shapes()) {
      all[prefix + name + ".weight"] = extents;
      if (name.starts_with("mlp") ? mlp_bias : (name.ends_with("o_proj") ? output_bias : qkv_bias))
        all[prefix + name + ".bias"] = {extents[0]};
    }
    all[prefix + "input_layernorm.weight"] =
        all[prefix + "post_attention_layernorm.weight"] = {hidden};
    if (head_norms)
      all[prefix + "self_attn.q_norm.weight"] =
          all[prefix + "self_attn.k_norm.weight"] = {head_size};
  }
  return all;
}

namespace detail {

/// Reads keys of one JSON object, with errors that name the file and the key.
struct config_reader {
  const nlohmann::json& object;
  const std::filesystem::path& path;

  const nlohmann::json& operator[](const char* key) const { return member(object, key); }

  void check(bool fine, const char* key, const char* complaint) const {
    if (!fine)
      require_of(path, false, key, " is ",
                 (*this)[key].is_null() ? "missing" : printable((*this)[key].dump()) + complaint);
  }

  void refuse_if(bool asked_for, const char* key) const {
    check(!asked_for, key, ", which berth does not implement");
  }

  double positive(const char* key, double otherwise = 0) const {
    const nlohmann::json& value = (*this)[key];
    const double number =
        value.is_number() ? value.get<double>() : (value.is_null() ? otherwise : 0);
    check(number > 0, key, ", not a positive number");
    return number;
  }

  i64 count(const char* key, i64 otherwise = 0, i64 most = 1 << 24) const {
    const double number = positive(key, static_cast<double>(otherwise));
    check(number == std::floor(number) && number <= static_cast<double>(most), key,
          ", not a whole number of a plausible size");
    return static_cast<i64>(number);
  }

  bool flag(const char* key) const {
    check((*this)[key].is_null() || (*this)[key].is_boolean(), key, ", not true or false");
    return (*this)[key] == true;
  }
};

inline std::vector<float> rope_frequencies(const config_reader& config, i64 head_size) {
  const config_reader parameters{config["rope_parameters"], config.path};
  const config_reader scaling{
      config[config["rope_scaling"].is_null() ? "rope_parameters" : "rope_scaling"], config.path};
  for (const char* key : {"rope_parameters", "rope_scaling"})
    config.check(config[key].is_null() || config[key].is_object(), key, ", not an object");
  const char* kind_key = scaling["rope_type"].is_null() ? "type" : "rope_type";
  const std::string_view kind =
      scaling[kind_key].is_null() ? "default" : string_in(scaling[kind_key]);
  config.refuse_if(kind != "default" && kind != "llama3" && kind != "linear",
                   config["rope_scaling"].is_null() ? "rope_parameters" : "rope_scaling");
  for (const config_reader& level : {config, parameters, scaling}) {
    level.refuse_if(level.positive("partial_rotary_factor", 1) != 1, "partial_rotary_factor");
    level.refuse_if(!level["mrope_section"].is_null(), "mrope_section");
  }

  const double theta = scaling.positive(
      "rope_theta", parameters.positive("rope_theta", config.positive("rope_theta", 10000)));
  std::vector<float> frequencies;
  for (i64 i = 0; i < head_size; i += 2) {
    double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_size));
    if (kind == "linear") frequency /= scaling.positive("factor");
    if (kind == "llama3") {
      // Waves that turn less than `low` times in the original context are stretched, those that
      // turn more than `high` times are kept, and those between are blended.
      const double low = scaling.positive("low_freq_factor");
      const double high = scaling.positive("high_freq_factor");
      const double turns =
          scaling.positive("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
      const double kept = turns <= low ? 0 : (turns >= high ? 1 : (turns - low) / (high - low));
      frequency *= kept + (1 - kept) / scaling.positive("factor");
    }
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

inline void refuse_other_architectures(const config_reader& config) {
  const std::string_view type = string_in(config["model_type"]);
  for (const char* key : {"vision_config", "audio_config", "text_config"}) {
    require_of(config.path, config[key].is_null(), "this ", printable(type), " model has a ", key,
               "; berth trains text models without vision or audio towers");
  }
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    require_of(config.path, inactive(config[key]), "this ", printable(type),
               " model is a mixture of experts (", key, "); berth trains dense models");
  }
  config.check(type == "llama" || type == "qwen2" || type == "qwen3", "model_type",
               "; berth implements llama, qwen2 and qwen3");
  for (const nlohmann::json& name : config["architectures"])
    config.refuse_if(!string_in(name).ends_with("ForCausalLM"), "architectures");
  config.refuse_if(!config["hidden_act"].is_null() && config["hidden_act"] != "silu" &&
                       config["hidden_act"] != "swish",
                   "hidden_act");
  for (const char* key : {"use_sliding_window", "attention_dropout", "attn_logit_softcapping",
                          "final_logit_softcapping", "rope_interleaved",
                          "dual_chunk_attention_config", "use_mrope"}) {
    config.refuse_if(!inactive(config[key]), key);
  }
  // Qwen's window is switched by use_sliding_window.
  config.refuse_if(type == "llama" && !inactive(config["sliding_window"]) &&
                       config["use_sliding_window"].is_null(),
                   "sliding_window");
  config.refuse_if(config["is_causal"] == false, "is_causal");
  for (const nlohmann::json& layer : config["layer_types"])
    config.refuse_if(layer != "full_attention", "layer_types");
}

}  // namespace detail

BERTH_OUT_OF_LINE llama_config parse_llama_config(const nlohmann::json& contents,
                                                  const std::filesystem::path& path) {
  const detail::config_reader config{contents, path};
  detail::refuse_other_architectures(config);
  const std::string_view type = detail::string_in(config["model_type"]);
  llama_config out{config.count("vocab_size"), config.count("hidden_size"),
                   config.count("intermediate_size"), config.count("num_hidden_layers", 0, 4096),
                   config.count("num_attention_heads", 0, 4096)};
  out.key_value_heads = config.count("num_key_value_heads", out.heads);
  out.head_size = config.count("head_dim", type == "qwen3" ? 128 : out.hidden / out.heads, 1 << 16);
  config.check(out.heads % out.key_value_heads == 0, "num_key_value_heads",
               ", which does not divide num_attention_heads");
  detail::require_of(path, out.head_size % 2 == 0, "head_dim is ", out.head_size,
                     ", but RoPE needs an even one");
  out.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  out.tied = config.flag("tie_word_embeddings");
  out.output_bias = type != "qwen2" && config.flag("attention_bias");
  out.qkv_bias = type == "qwen2" || out.output_bias;
  out.mlp_bias = type == "llama" && config.flag("mlp_bias");
  out.head_norms = type == "qwen3";
  if (detail::count_in(config["pad_token_id"]) >= 0)
    out.padding_id = detail::count_in(config["pad_token_id"]);
  out.frequencies = detail::rope_frequencies(config, out.head_size);
  return out;
}

}  // namespace berth
