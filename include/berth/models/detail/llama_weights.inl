// Out of line, so that a prebuilt program compiles no block for a `llama`.
#pragma once

#include <berth/models/llama_weights.hpp>

namespace berth {

BERTH_OUT_OF_LINE llama_weights::llama_weights(checkpoint source)
    : decoder_weights(std::move(source)), config_(detail::flattened(decoder_weights::config())) {}

BERTH_OUT_OF_LINE llama_weights::llama_weights(const nlohmann::json& config, std::uint64_t seed,
                                               std::optional<quant_format> quantize)
    : decoder_weights(config, seed, quantize),
      config_(detail::flattened(decoder_weights::config())) {}

}  // namespace berth
