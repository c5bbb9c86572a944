// Mistral: Llama's block, with sliding-window attention.
#pragma once

#include <berth/models/families/llama.hpp>

namespace berth {

struct mistral : llama_family {
  /// Ministral is the same, but its `layer_types` leave some blocks without a window.
  static constexpr std::array model_types{"mistral", "ministral"};

  static config read_config(const config_reader& file) {
    config c{file.common({.vocabulary = 32000,
                          .hidden = 4096,
                          .intermediate = 14336,
                          .blocks = 32,
                          .heads = 32,
                          .key_value_heads = 8})};
    require_silu(file);
    c.rope = file.rope(c.head_size);
    c.windows = file.windows(c.blocks, 4096, [](int /*block*/) { return true; });
    return c;
  }
};

}  // namespace berth
