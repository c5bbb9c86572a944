// Granite: Llama's block, with multipliers on the embeddings, the attention scores, the residual
// branches and the logits.
#pragma once

#include <berth/models/families/llama.hpp>

namespace berth {

struct granite {
  static constexpr std::array model_types{"granite"};

  struct config : llama_family::config {
    float score_scale = 1, residual_scale = 1;
  };

  static config read_config(const config_reader& file) {
    config c{{file.common(
        {.vocabulary = 32000, .hidden = 4096, .intermediate = 11008, .blocks = 32, .heads = 32})}};
    llama_family::require_silu(file);
    c.rope = file.rope(c.head_size);
    c.qkv_bias = c.output_bias = file.flag("attention_bias");
    c.mlp_bias = file.flag("mlp_bias");
    c.embedding_scale = static_cast<float>(file.positive("embedding_multiplier", 1));
    c.score_scale = static_cast<float>(file.positive("attention_multiplier", 1));
    c.residual_scale = static_cast<float>(file.positive("residual_multiplier", 1));
    c.logit_scale = static_cast<float>(1 / file.positive("logits_scaling", 1));
    return c;
  }

  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    auto attention = llama_family::make_attention(c, load, index).as_residual();
    auto mlp = llama_family::make_feed_forward(c, load).as_residual();
    attention.mixer.scale = c.score_scale;
    attention.multiplier = mlp.multiplier = c.residual_scale;
    return [attention, mlp](const tensor<T, D>& x, const sequence_context<D>& context) {
      return mlp(attention(x, context), context);
    };
  }
};

}  // namespace berth
