// SmolLM3: Llama's block, with no RoPE (NoPE) in some layers.
#pragma once

#include <berth/models/families/llama.hpp>

namespace berth {

struct smollm3 {
  static constexpr std::array model_types{"smollm3"};

  struct config : llama_family::config {
    std::vector<std::int64_t> no_rope_layers{};  ///< despite its name, 1 where a block has RoPE
    std::int64_t no_rope_interval = 0;           ///< applies without that list

    bool has_rope(int block) const {
      if (no_rope_layers.empty()) return (block + 1) % no_rope_interval != 0;
      return no_rope_layers[static_cast<std::size_t>(block)] != 0;
    }
  };

  static config read_config(const config_reader& file) {
    config c{{file.common({.vocabulary = 128256,
                           .hidden = 2048,
                           .intermediate = 11008,
                           .blocks = 36,
                           .heads = 16,
                           .key_value_heads = 4,
                           .tied = true,
                           .padding_id = 128004})}};
    llama_family::require_silu(file);
    c.rope = file.rope(c.head_size, {.default_theta = 2e6});
    c.no_rope_layers = file.counts("no_rope_layers");
    c.no_rope_interval = file.count("no_rope_layer_interval", 4);
    file.check(!file.has("no_rope_layers") || std::ssize(c.no_rope_layers) >= c.blocks,
               "no_rope_layers", ", which has fewer entries than there are blocks");
    const bool slides = file.flag("use_sliding_window");
    c.windows = file.windows(c.blocks, {}, [&](int block) { return slides && !c.has_rope(block); });
    c.qkv_bias = c.output_bias = file.flag("attention_bias");
    c.mlp_bias = file.flag("mlp_bias");
    return c;
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    transformer_block<T, D> block = llama_family::make_block(c, load, index);
    block.attention.head_size = c.head_size;
    if (!c.has_rope(index)) block.attention.rotary_size = 0;
    return block;
  }
};

}  // namespace berth
