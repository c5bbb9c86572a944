// A model's weights together with its family.
#pragma once

#include <berth/models/detail/typed_family.hpp>

namespace berth {

/// Whichever of these families has the `model_type` of config.json.
template <class... Families>
struct one_of {
  using config = decoder_config;
};

/// The weights of a model of `Family`. Throws a `file_error` for another `model_type`, and for a
/// setting that the family does not implement.
template <class Family>
class decoder_weights : public model_weights {
 public:
  /// Throws a `file_error` unless the checkpoint has exactly the tensors that its configuration
  /// implies.
  decoder_weights(checkpoint source)
      : model_weights(detail::entries_of<Family>(), std::move(source)) {}

  /// Random weights, as transformers initialises them, for the model of this config.json.
  decoder_weights(const nlohmann::json& config, std::uint64_t seed,
                  std::optional<quant_format> quantize = {})
      : model_weights(detail::entries_of<Family>(), config, seed, quantize) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it only adds the type
  const typename Family::config& config() const {
    return static_cast<const typename Family::config&>(model_weights::config());
  }
};

}  // namespace berth
