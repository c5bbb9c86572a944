// gpt-oss: attention with sinks, and in every block experts with biases and a clamped SwiGLU.
#pragma once

#include <berth/models/families/qwen3_moe.hpp>
#include <berth/nn/sink_attention.hpp>

namespace berth {

struct gpt_oss {
  static constexpr std::array model_types{"gpt_oss"};

  struct config : llama_family::config {
    std::int64_t active_experts = 0;
    expert_gate gate{};
  };

  static config read_config(const config_reader& file) {
    config c{{file.common({.vocabulary = 201088,
                           .hidden = 2880,
                           .intermediate = 2880,
                           .blocks = 36,
                           .heads = 64,
                           .key_value_heads = 8,
                           .head_size = 64,
                           .norm_epsilon = 1e-5F})}};
    file.check(file.has("rope_scaling") || file.has("rope_parameters"), "rope_scaling",
               "; gpt-oss needs its YaRN settings");
    c.rope = file.rope(c.head_size, {.default_theta = 150000});
    c.windows = file.windows(c.blocks, 128, [](int block) { return block % 2 == 0; });
    c.qkv_bias = c.output_bias = file.flag("attention_bias", true);
    c.active_experts = qwen3_moe::read_experts(file, c, 4);
    file.check(c.experts > 0, "num_local_experts", ", but every block has experts");
    c.gate = {.alpha = static_cast<float>(file.positive("swiglu_alpha", 1.702)),
              .limit = static_cast<float>(file.positive("swiglu_limit", 7)),
              .up_offset = 1,
              .interleaved = true};
    return c;
  }

  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    const auto plain = llama_family::make_attention(c, load, index);
    const residual_sublayer<T, D, sink_attention_mixer<T, D>> attention{
        plain.norm,
        plain.inputs,
        {load.values("self_attn.sinks", {c.heads}), plain.window},
        plain.output};
    const experts_sublayer<T, D> mlp{
        load.norm("post_attention_layernorm", c.hidden),
        {load.linear("mlp.router", c.hidden, c.experts, {.bias = true, .router = true}),
         load.experts("mlp.experts", {c.experts, c.active_experts, c.hidden, c.intermediate},
                      {.stacked = true, .gate = c.gate, .inputs_first = true, .bias = true}),
         c.active_experts, true}};
    return [attention, mlp](const tensor<T, D>& x, const sequence_context<D>& context) {
      return mlp(attention(x, context), context);
    };
  }
};

}  // namespace berth
