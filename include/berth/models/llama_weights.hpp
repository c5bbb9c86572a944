// The weights of a Llama, Qwen2 or Qwen3 model.
#pragma once

#include <berth/models/llama_config.hpp>

namespace berth {

/// `decoder_weights<llama_family>`, whose `config()` is a `llama_config`.
class llama_weights : public decoder_weights<llama_family> {
 public:
  llama_weights(checkpoint source);
  llama_weights(const nlohmann::json& config, std::uint64_t seed,
                std::optional<quant_format> quantize = {});

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the released type
  const llama_config& config() const { return config_; }

 private:
  llama_config config_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/models/detail/llama_weights.inl>
#endif
