// Gemma 2: a norm before and after each sublayer, sliding-window attention in every other block,
// and a softcap on the attention scores and on the logits.
#pragma once

#include <berth/models/layer_loader.hpp>

#include <array>
#include <cmath>

namespace berth {

struct gemma2 {
  static constexpr std::array model_types{"gemma2"};

  struct config : decoder_config {
    bool attention_bias = false;
    float score_scale = 1;
    float score_softcap = 0;  ///< 0 for none
  };

  static config read_config(const config_reader& file) {
    config c = read_shared(file, 256000, 30);
    c.score_softcap = softcap(file, "attn_logit_softcapping", 50);
    c.rope = file.rope(c.head_size);
    c.windows = file.windows(c.blocks, 4096, [](int block) { return block % 2 == 0; });
    return c;
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    const std::int64_t queries = c.heads * c.head_size;
    const std::int64_t keys = c.key_value_heads * c.head_size;
    const auto norm = [&](const char* name) { return load.norm(name, c.hidden, c.norm_offset); };
    const linear_options biased{.bias = c.attention_bias};
    return {{.norm = norm("input_layernorm"),
             .inputs = load.linears({{"self_attn.q_proj", queries},
                                     {"self_attn.k_proj", keys},
                                     {"self_attn.v_proj", keys}},
                                    c.hidden, biased),
             .output = load.linear("self_attn.o_proj", queries, c.hidden, biased),
             .output_norm = norm("post_attention_layernorm"),
             .norm_offset = c.norm_offset,
             .window = c.window_of(index),
             .scale = c.score_scale,
             .softcap = c.score_softcap},
            {.norm = norm("pre_feedforward_layernorm"),
             .inputs = load.linears(
                 {{"mlp.gate_proj", c.intermediate}, {"mlp.up_proj", c.intermediate}}, c.hidden),
             .output = load.linear("mlp.down_proj", c.intermediate, c.hidden),
             .output_norm = norm("post_feedforward_layernorm"),
             .norm_offset = c.norm_offset,
             .activation = gate_activation::gelu_tanh}};
  }

 protected:
  /// The keys that Gemma 3 has too, with the defaults in which the two differ.
  static config read_shared(const config_reader& file, std::int64_t vocabulary,
                            std::optional<double> logit_softcap) {
    config c{file.common({.vocabulary = vocabulary,
                          .hidden = 2304,
                          .intermediate = 9216,
                          .blocks = 26,
                          .heads = 8,
                          .key_value_heads = 4,
                          .head_size = 256,
                          .norm_offset = 1,
                          .tied = true,
                          .padding_id = 0})};
    const std::string activation = file.text("hidden_activation", "gelu_pytorch_tanh");
    file.refuse_if(activation != "gelu_pytorch_tanh" && activation != "gelu_new",
                   "hidden_activation");
    file.refuse_if(file.active("use_bidirectional_attention"), "use_bidirectional_attention");
    c.embedding_scale = static_cast<float>(std::sqrt(c.hidden));
    c.logit_softcap = softcap(file, "final_logit_softcapping", logit_softcap);
    c.attention_bias = file.flag("attention_bias");
    c.score_scale = static_cast<float>(1 / std::sqrt(file.positive("query_pre_attn_scalar", 256)));
    return c;
  }

  static float softcap(const config_reader& file, const char* key,
                       std::optional<double> if_absent) {
    return static_cast<float>(file.positive_or_off(key, if_absent).value_or(0));
  }
};

}  // namespace berth
