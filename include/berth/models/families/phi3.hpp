// Phi-3, Phi-3.5 and Phi-4-mini: fused QKV and gate-up projections, partial RoPE and LongRoPE.
#pragma once

#include <berth/models/families/llama.hpp>

namespace berth {

struct phi3 {
  static constexpr std::array model_types{"phi3"};

  using config = decoder_config;

  static config read_config(const config_reader& file) {
    config c = file.common({.vocabulary = 32064,
                            .hidden = 3072,
                            .intermediate = 8192,
                            .blocks = 32,
                            .heads = 32,
                            .norm_epsilon = 1e-5F,
                            .padding_id = 32000});
    llama_family::require_silu(file);
    file.refuse_if(file.active("resid_pdrop"), "resid_pdrop");
    c.rope = file.rope(c.head_size, {.may_be_partial = true});
    if (file.has("sliding_window"))
      c.windows.assign(static_cast<std::size_t>(c.blocks), file.count("sliding_window"));
    return c;
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    const std::int64_t queries = c.heads * c.head_size;
    const std::int64_t keys = c.key_value_heads * c.head_size;
    return {{.norm = load.norm("input_layernorm", c.hidden),
             .inputs = load.linears({{"self_attn.qkv_proj", queries + 2 * keys}}, c.hidden),
             .output = load.linear("self_attn.o_proj", queries, c.hidden),
             .window = c.window_of(index),
             .head_size = c.head_size,
             .rotary_size = 2 * std::ssize(c.rope.frequencies)},
            {.norm = load.norm("post_attention_layernorm", c.hidden),
             .inputs = load.linears({{"mlp.gate_up_proj", 2 * c.intermediate}}, c.hidden),
             .output = load.linear("mlp.down_proj", c.intermediate, c.hidden)}};
  }
};

}  // namespace berth
