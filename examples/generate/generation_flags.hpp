// generate's flags, which override the defaults of generation_config.json.
#pragma once

#include "../common/sampling_flags.hpp"

namespace examples {

class generation_flags {
 public:
  void add_to(command_line& flags) {
    flags_ = &flags;
    berth::generation_options& given = common_.options;
    flags.section(
        "Sampling (generation_config.json overrides these defaults, and flags override it)");
    common_.add_to(flags);
    flags.number("--min-new-tokens", given.min_new_tokens, 0, "Ban the stop tokens for so many");
    flags.number("--repetition-penalty", given.repetition_penalty, 0,
                 "Above 1, makes the tokens of the prompt and the completion less likely");
    flags.number("--no-repeat-ngram", given.no_repeat_ngram, 0,
                 "No run of so many tokens comes twice");
    flags.list("--ban", banned_, "Token ids that never come");
    flags.toggle("--ignore-generation-config", ignore_file_,
                 "Take only the stop tokens from generation_config.json");
    flags.number("--seed", given.seed, 0, "Of the sampling (default 0)");
    flags.number("--batch", given.batch, 1,
                 "Sequences at a time on a device (default 16, or fewer if they do not fit)");
  }

  bool has(const char* name) const { return flags_->has(name); }

  /// `adapter` is its folder, or empty.
  berth::generation_options options_for(const berth::model_weights& weights,
                                        const std::filesystem::path& adapter) const {
    const berth::generation_options given = common_.options_for(weights, adapter);
    berth::generation_options all = ignore_file_ ? given : defaults(weights, adapter);
    const auto take = [&](const char* name, auto& target, auto value) {
      if (has(name)) target = value;
    };
    take("--new-tokens", all.new_tokens, given.new_tokens);
    take("--new-tokens", all.max_length, 0);
    take("--min-new-tokens", all.min_new_tokens, given.min_new_tokens);
    take("--samples", all.samples, given.samples);
    take("--top-k", all.sampling.top_k, given.sampling.top_k);
    take("--top-p", all.sampling.top_p, given.sampling.top_p);
    take("--repetition-penalty", all.repetition_penalty, given.repetition_penalty);
    take("--no-repeat-ngram", all.no_repeat_ngram, given.no_repeat_ngram);
    if (has("--ban")) all.banned.clear();
    for (const std::int32_t id : banned_) all.banned.push_back({id});
    all.stop_tokens = given.stop_tokens;
    all.seed = given.seed;
    all.batch = given.batch;
    if (all.sampling.temperature == 0 && !has("--temperature") &&
        (has("--top-k") || has("--top-p")))
      throw berth::usage_error(
          "--top-k and --top-p need --temperature; without it, this model's decoding is greedy");
    return all;
  }

 private:
  berth::generation_options defaults(const berth::model_weights& weights,
                                     const std::filesystem::path& adapter) const {
    std::optional<float> temperature;
    if (has("--temperature")) temperature = common_.options.sampling.temperature;
    try {
      return generation_defaults(weights, adapter, temperature);
    } catch (const berth::file_error& error) {
      throw berth::file_error(std::string(error.what()) +
                              "; --ignore-generation-config takes only the file's stop tokens");
    }
  }

  const command_line* flags_ = nullptr;
  sampling_flags common_;
  std::vector<std::int32_t> banned_;
  bool ignore_file_ = false;
};

}  // namespace examples
