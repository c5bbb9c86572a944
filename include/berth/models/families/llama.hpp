// Llama, Qwen2 and Qwen3.
#pragma once

#include <berth/models/layer_loader.hpp>

#include <array>

namespace berth {

struct llama_family {
  static constexpr std::array model_types{"llama", "qwen2", "qwen3"};

  struct config : decoder_config {
    bool qkv_bias = false, output_bias = false, mlp_bias = false;
    bool head_norms = false;  ///< QK-norm, as in Qwen3
  };

  BERTH_LAZY static config read_config(const config_reader& file) {
    const std::string type = file.text("model_type");
    const bool qwen = type != "llama";
    config c{file.common({.vocabulary = qwen ? 151936 : 32000,
                          .hidden = 4096,
                          .intermediate = qwen ? 22016 : 11008,
                          .blocks = 32,
                          .heads = 32,
                          .key_value_heads = qwen ? 32 : 0,
                          .head_size = type == "qwen3" ? 128 : 0})};
    require_silu(file);
    c.rope = file.rope(c.head_size);
    if (qwen && file.flag("use_sliding_window")) {
      const std::int64_t first = file.count("max_window_layers", 28, 0);
      c.windows = file.windows(c.blocks, 4096, [first](int block) { return block >= first; });
    }
    c.output_bias = type != "qwen2" && file.flag("attention_bias");
    c.qkv_bias = type == "qwen2" || c.output_bias;
    c.mlp_bias = !qwen && file.flag("mlp_bias");
    c.head_norms = type == "qwen3";
    return c;
  }

  BERTH_LAZY static void require_silu(const config_reader& file) {
    const std::string activation = file.text("hidden_act", "silu");
    file.refuse_if(activation != "silu" && activation != "swish", "hidden_act");
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    return {make_attention(c, load, index), make_feed_forward(c, load)};
  }

  template <class T, class D>
  static attention_sublayer<T, D> make_attention(const config& c, layer_loader<T, D>& load,
                                                 int index) {
    const std::int64_t queries = c.heads * c.head_size;
    const std::int64_t keys = c.key_value_heads * c.head_size;
    const auto head_norm = [&](const char* name) {
      return c.head_norms ? load.norm(name, c.head_size) : rms_norm<T, D>{};
    };
    return {
        .norm = load.norm("input_layernorm", c.hidden),
        .inputs = load.linears(
            {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
            c.hidden, {.bias = c.qkv_bias}),
        .output = load.linear("self_attn.o_proj", queries, c.hidden, {.bias = c.output_bias}),
        .query_norm = head_norm("self_attn.q_norm"),
        .key_norm = head_norm("self_attn.k_norm"),
        .window = c.window_of(index)};
  }

  template <class T, class D>
  static feed_forward_sublayer<T, D> make_feed_forward(const config& c, layer_loader<T, D>& load) {
    return {
        .norm = load.norm("post_attention_layernorm", c.hidden),
        .inputs = load.linears({{"mlp.gate_proj", c.intermediate}, {"mlp.up_proj", c.intermediate}},
                               c.hidden, {.bias = c.mlp_bias}),
        .output = load.linear("mlp.down_proj", c.intermediate, c.hidden, {.bias = c.mlp_bias})};
  }
};

}  // namespace berth
