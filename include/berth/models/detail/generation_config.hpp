// Reading generation_config.json as transformers does.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/models/generation_options.hpp>
#include <berth/models/model_weights.hpp>

#include <limits>

namespace berth::detail {

class generation_config {
 public:
  /// The file in `folder`, or else the checkpoint's, or else the same keys of config.json.
  BERTH_LAZY generation_config(const model_weights& weights, const std::filesystem::path& folder) {
    const std::filesystem::path base = weights.source() ? weights.source()->folder() : "";
    const auto has_file = [](const std::filesystem::path& place) {
      return exists(symlink_status(place / file_name));
    };
    const bool own = !folder.empty() && has_file(folder);
    if (!own) tokenizer_ = folder;
    if (own || (weights.source() && has_file(base))) {
      path_ = (own ? folder : base) / file_name;
      file_ = read_json_file(path_);
      require_of(path_, file_.is_object(), "the file is not a JSON object");
      return;
    }
    path_ = base / "config.json";
    file_ = weights.config_json();
    for (const auto& entry : member(weights.config_json(), "text_config").items())
      file_[entry.key()] = text_setting(weights.config_json(), entry.key().c_str());
  }

  BERTH_LAZY std::vector<std::int32_t> stop_tokens() const {
    std::vector<std::int32_t> tokens = ids_in("eos_token_id", member(file_, "eos_token_id"));
    const auto more = tokenizers_eos();
    if (more && std::ranges::count(tokens, *more) == 0) tokens.push_back(*more);
    return tokens;
  }

  /// `temperature` overrides the file's, and whether it samples.
  BERTH_LAZY generation_options options(std::optional<float> temperature) const {
    const config_reader in(file_, path_);
    generation_options out{.stop_tokens = stop_tokens()};
    if (in.has("max_length") && !in.has("max_new_tokens"))
      out.new_tokens = out.max_length = in.count("max_length");
    out.new_tokens = in.count("max_new_tokens", out.new_tokens);
    out.min_new_tokens = in.count("min_new_tokens", 0, 0);
    out.samples = in.count("num_return_sequences", 1);
    out.repetition_penalty = static_cast<float>(in.positive("repetition_penalty", 1));
    out.no_repeat_ngram = in.count("no_repeat_ngram_size", 0, 0);
    out.banned = banned();
    if (!temperature && in.flag("do_sample") && member(file_, "temperature") != 0)
      temperature = static_cast<float>(in.positive("temperature", 1));
    out.sampling.temperature = temperature.value_or(0);
    if (out.sampling.temperature > 0) {
      // transformers' default, which its earlier versions leave out of the file.
      out.sampling.top_k = in.count("top_k", in.flag("do_sample") ? 50 : 0, 0);
      out.sampling.top_p = static_cast<float>(std::min(in.positive("top_p", 1), 1.0));
    }
    refuse_others(out.sampling.temperature > 0);
    return out;
  }

 private:
  static constexpr const char* file_name = "generation_config.json";

  /// A single number is a list of one, and null of none.
  BERTH_LAZY std::vector<std::int32_t> ids_in(const char* key, const nlohmann::json& given) const {
    std::vector<std::int32_t> tokens;
    for (const nlohmann::json& id : given) {
      const i64 token = given.is_object() ? -1 : count_in(id);
      require_of(path_, token >= 0 && token <= std::numeric_limits<std::int32_t>::max(), key,
                 " has ", printable(given.dump()), ", not a token id or a list of them");
      tokens.push_back(static_cast<std::int32_t>(token));
    }
    return tokens;
  }

  BERTH_LAZY prompt_list banned() const {
    prompt_list runs;
    for (const std::int32_t id : ids_in("suppress_tokens", member(file_, "suppress_tokens")))
      runs.push_back({id});
    const std::vector<std::int32_t> stops = stop_tokens();
    for (const nlohmann::json& word : member(file_, "bad_words_ids")) {
      config_reader(file_, path_)
          .check(word.is_array() && !word.empty(), "bad_words_ids", ", not a list of lists of ids");
      auto run = ids_in("bad_words_ids", word);
      // As in transformers, this key cannot ban a stop token.
      if (run.size() > 1 || std::ranges::count(stops, run[0]) == 0) runs.push_back(std::move(run));
    }
    return runs;
  }

  /// The keys with which transformers would give other tokens than berth.
  BERTH_LAZY void refuse_others(bool samples) const {
    const config_reader in(file_, path_);
    const auto not_one = [&](const char* key) { return in.has(key) && member(file_, key) != 1; };
    for (const char* key :
         {"begin_suppress_tokens", "constraints", "dola_layers", "encoder_no_repeat_ngram_size",
          "exponential_decay_length_penalty", "force_words_ids", "max_time", "sequence_bias",
          "stop_strings", "token_healing", "watermarking_config"})
      in.refuse_if(in.active(key), key);
    for (const char* key : {"forced_bos_token_id", "forced_eos_token_id"})
      in.refuse_if(in.has(key), key);
    for (const char* key : {"encoder_repetition_penalty", "guidance_scale", "num_beams"})
      in.refuse_if(not_one(key), key);
    in.refuse_if(in.active("min_length") && not_one("min_length") && !in.has("min_new_tokens"),
                 "min_length");
    in.refuse_if(!samples && in.active("penalty_alpha"), "penalty_alpha");
    if (!samples) return;
    for (const char* key : {"epsilon_cutoff", "eta_cutoff", "min_p", "top_h"})
      in.refuse_if(in.active(key), key);
    in.refuse_if(not_one("typical_p"), "typical_p");
  }

  /// TRL saves an adapter with the tokenizer that has its end-of-turn token, and without a
  /// generation_config.json.
  BERTH_LAZY std::optional<std::int32_t> tokenizers_eos() const {
    const auto settings_path = tokenizer_ / "tokenizer_config.json";
    if (tokenizer_.empty() || !exists(settings_path)) return {};
    const nlohmann::json settings = read_json_file(settings_path);
    const nlohmann::json& named = member(settings, "eos_token");
    const nlohmann::json& eos = named.is_object() ? member(named, "content") : named;
    if (!eos.is_string()) return {};
    for (const auto& entry : member(settings, "added_tokens_decoder").items()) {
      const int id = natural_number(entry.key());
      if (id >= 0 && member(entry.value(), "content") == eos) return id;
    }
    const auto tokens_path = tokenizer_ / "tokenizer.json";
    if (!exists(tokens_path)) return {};
    // Special tokens are all in `added_tokens`. The rest is too large for `read_json_file`.
    const input_file file(tokens_path);
    const std::string source = file.read(0, file.size());
    refuse_lfs_pointer(tokens_path, source);
    require_of(tokens_path, outline_of(source).depth <= max_json_depth, "it is nested too deep");
    const nlohmann::json tokens = parse_outlined(
        source, tokens_path.native(),
        [](int depth, nlohmann::json::parse_event_t kind, const nlohmann::json& key) {
          return depth != 1 || kind != nlohmann::json::parse_event_t::key || key == "added_tokens";
        });
    for (const nlohmann::json& token : member(tokens, "added_tokens")) {
      const int id = natural_number(member(token, "id").dump());
      if (id >= 0 && member(token, "content") == eos) return id;
    }
    return {};
  }

  std::filesystem::path path_;
  nlohmann::json file_;
  std::filesystem::path tokenizer_;  ///< a folder whose tokenizer's EOS also stops
};

}  // namespace berth::detail
