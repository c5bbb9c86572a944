// Gemma 3's text model, alone or in a multimodal checkpoint: Gemma 2's block with QK-norm, no
// softcap on the attention scores, and a separate RoPE for the sliding-window blocks.
#pragma once

#include <berth/models/families/gemma2.hpp>

namespace berth {

struct gemma3 : gemma2 {
  static constexpr std::array model_types{"gemma3_text", "gemma3"};

  static config read_config(const config_reader& outer) {
    const config_reader file = outer.text_config();
    config c = read_shared(file, 262208, std::nullopt);
    c.rope = file.rope(c.head_size, {.layer_type = "full_attention", .default_theta = 1e6});
    c.window_rope = file.rope(c.head_size,
                              {.layer_type = "sliding_attention", .theta = "rope_local_base_freq"});
    const std::int64_t period = file.count("sliding_window_pattern", 6);
    c.windows = file.windows(c.blocks, 4096, [=](int block) { return (block + 1) % period != 0; });
    outer.read_wrapper(c, {.towers = {"vision_tower.", "multi_modal_projector."},
                           .decoder = "language_model.model.",
                           .head = "language_model.lm_head."});
    if (c.wrapper) c.logit_softcap = 0;  // transformers' wrapper never applies it
    return c;
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    transformer_block<T, D> block = gemma2::make_block(c, load, index);
    block.attention.query_norm = load.norm("self_attn.q_norm", c.head_size, c.norm_offset);
    block.attention.key_norm = load.norm("self_attn.k_norm", c.head_size, c.norm_offset);
    return block;
  }
};

}  // namespace berth
