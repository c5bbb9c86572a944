// Saving a `llama`.
#pragma once

#include <berth/models/llama_weights.hpp>
#include <berth/models/save.hpp>

namespace berth {

/// This one also takes a `checkpoint` for `start`.
inline void save_checkpoint(const std::filesystem::path& folder, const parameter_list& parameters,
                            const llama_weights& start) {
  save_checkpoint(folder, parameters, static_cast<const model_weights&>(start));
}

}  // namespace berth
