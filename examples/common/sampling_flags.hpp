// The flags of generation, which generate and grpo share.
#pragma once

#include <berth/models/generate.hpp>

#include "flags.hpp"

namespace examples {

struct sampling_flags {
  berth::generation_options options;
  bool ignore_eos = false;
  std::vector<std::int32_t> stop{};

  void add_to(command_line& flags) {
    flags.number("--new-tokens", options.new_tokens, 0, "The most tokens of a completion")
        .show_default();
    flags.number("--samples", options.samples, 1, "Completions of each prompt").show_default();
    flags
        .number("--temperature", options.sampling.temperature, 0,
                "Divides the logits; 0 takes the likeliest token")
        .show_default();
    flags.number("--top-k", options.sampling.top_k, 0, "Sample only from so many likeliest tokens");
    flags.number("--top-p", options.sampling.top_p, 0,
                 "Sample only from the likeliest tokens that have so much probability");
    flags.toggle("--ignore-eos", ignore_eos, "Go on past the model's stop tokens");
    flags.list("--stop", stop, "Also stop at these token ids");
  }

  /// With the stop tokens, and nothing else of generation_config.json. `folder` may have its own.
  berth::generation_options options_for(const berth::model_weights& weights,
                                        const std::filesystem::path& folder = {}) const {
    berth::generation_options all = options;
    if (!ignore_eos) all.stop_tokens = stop_tokens_of(weights, folder);
    all.stop_tokens.insert(all.stop_tokens.end(), stop.begin(), stop.end());
    return all;
  }
};

}  // namespace examples
