// Qwen3.5's text model, dense or with experts: gated delta layers, and gated attention in every
// fourth block.
#pragma once

#include <berth/models/families/qwen3_moe.hpp>
#include <berth/nn/delta_rule.hpp>
#include <berth/nn/gated_attention.hpp>
#include <berth/nn/shared_expert.hpp>

namespace berth {

struct qwen3_5 {
  static constexpr std::array model_types{"qwen3_5", "qwen3_5_text", "qwen3_5_moe",
                                          "qwen3_5_moe_text"};

  struct config : decoder_config {
    std::vector<bool> attends{};  ///< by block; the others have a delta layer
    bool attention_bias = false;
    std::int64_t key_heads = 0, value_heads = 0, key_size = 0, value_size = 0, taps = 0;
    std::int64_t active_experts = 0, expert_width = 0, shared_width = 0;
  };

  static config read_config(const config_reader& whole) {
    const bool sparse = whole.text("model_type").starts_with("qwen3_5_moe");
    const config_reader file = whole.text_config();
    config c{file.common({.vocabulary = 248320,
                          .hidden = sparse ? 2048 : 4096,
                          .intermediate = 12288,
                          .blocks = sparse ? 40 : 32,
                          .heads = 16,
                          .key_value_heads = sparse ? 2 : 4,
                          .head_size = 256,
                          .norm_offset = 1})};
    whole.read_wrapper(c, {.towers = {"model.visual.", "mtp."}, .tied = false});
    llama_family::require_silu(file);
    c.rope = file.rope(c.head_size, {.may_be_partial = true, .default_share = 0.25});
    c.attention_bias = file.flag("attention_bias");
    const std::int64_t period = file.count("full_attention_interval", 4);
    c.attends = file.blocks_of_type(c.blocks, "full_attention", {"linear_attention"},
                                    [period](int block) { return (block + 1) % period == 0; });
    c.key_heads = file.count("linear_num_key_heads", 16);
    c.value_heads = file.count("linear_num_value_heads", 32);
    file.check(c.value_heads % c.key_heads == 0, "linear_num_value_heads",
               ", which is no multiple of linear_num_key_heads");
    c.key_size = file.count("linear_key_head_dim", 128);
    file.check(c.key_size <= 128, "linear_key_head_dim", "; the limit is 128");
    c.value_size = file.count("linear_value_head_dim", 128);
    c.taps = file.count("linear_conv_kernel_dim", 4);
    file.check(c.taps <= 4, "linear_conv_kernel_dim", "; the limit is 4");
    if (!sparse) return c;
    c.active_experts = qwen3_moe::read_experts(file, c, 8, 256);
    file.check(c.experts > 0, "num_experts", ", but every block has experts");
    c.expert_width = file.count("moe_intermediate_size", 512);
    c.shared_width = file.count("shared_expert_intermediate_size", 512);
    return c;
  }

  template <class T, class D>
  using sublayer = std::function<tensor<T, D>(const tensor<T, D>&, const sequence_context<D>&)>;

  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    const auto mixing = c.attends.begin()[index] ? make_attention(c, load) : make_delta(c, load);
    const auto mlp = c.experts > 0 ? make_experts(c, load) : make_mlp(c, load);
    return [mixing, mlp](const tensor<T, D>& x, const sequence_context<D>& context) {
      return mlp(mixing(x, context), context);
    };
  }

  template <class T, class D>
  static sublayer<T, D> make_delta(const config& c, layer_loader<T, D>& load) {
    const std::int64_t values = c.value_heads * c.value_size;
    const std::int64_t channels = 2 * c.key_heads * c.key_size + values;
    return residual_sublayer<T, D, gated_delta_mixer<T, D>>{
        .norm = load.norm("input_layernorm", c.hidden, 1),
        .inputs = load.linears({{"linear_attn.in_proj_qkv", channels},
                                {"linear_attn.in_proj_z", values},
                                {"linear_attn.in_proj_a", c.value_heads},
                                {"linear_attn.in_proj_b", c.value_heads}},
                               c.hidden),
        .mixer = {{load.values("linear_attn.conv1d.weight", {channels, 1, c.taps}, {}), true},
                  load.values("linear_attn.A_log", {c.value_heads}),
                  load.values("linear_attn.dt_bias", {c.value_heads}, -3),
                  load.norm("linear_attn.norm", c.value_size),
                  c.key_heads},
        .output = load.linear("linear_attn.out_proj", values, c.hidden),
        .norm_offset = 1};
  }

  template <class T, class D>
  static sublayer<T, D> make_attention(const config& c, layer_loader<T, D>& load) {
    const std::int64_t queries = c.heads * c.head_size, keys = c.key_value_heads * c.head_size;
    const linear_options biased{.bias = c.attention_bias};
    return residual_sublayer<T, D, gated_attention_mixer<T, D>>{
        .norm = load.norm("input_layernorm", c.hidden, 1),
        .inputs = load.linears({{"self_attn.q_proj", 2 * queries},
                                {"self_attn.k_proj", keys},
                                {"self_attn.v_proj", keys}},
                               c.hidden, biased),
        .mixer = {{.query_norm = load.norm("self_attn.q_norm", c.head_size, 1),
                   .key_norm = load.norm("self_attn.k_norm", c.head_size, 1),
                   .norm_offset = 1,
                   .head_size = c.head_size,
                   .rotary_size = 2 * std::ssize(c.rope.frequencies),
                   .heads = c.heads}},
        .output = load.linear("self_attn.o_proj", queries, c.hidden, biased),
        .norm_offset = 1};
  }

  template <class T, class D>
  static sublayer<T, D> make_mlp(const config& c, layer_loader<T, D>& load) {
    return feed_forward_sublayer<T, D>{
        .norm = load.norm("post_attention_layernorm", c.hidden, 1),
        .inputs = load.linears({{"mlp.gate_proj", c.intermediate}, {"mlp.up_proj", c.intermediate}},
                               c.hidden),
        .output = load.linear("mlp.down_proj", c.intermediate, c.hidden),
        .norm_offset = 1};
  }

  template <class T, class D>
  static sublayer<T, D> make_experts(const config& c, layer_loader<T, D>& load) {
    const experts_shape size{c.experts, c.active_experts, c.hidden, c.expert_width};
    return residual_sublayer<T, D, shared_expert_mixer<T, D>>{
        .norm = load.norm("post_attention_layernorm", c.hidden, 1),
        .mixer = {{{load.linear("mlp.gate", c.hidden, c.experts, {.router = true}),
                    load.experts("mlp.experts", size, {.stacked = true}), c.active_experts, true}},
                  load.linear("mlp.shared_expert.gate_proj", c.hidden, c.shared_width),
                  load.linear("mlp.shared_expert.up_proj", c.hidden, c.shared_width),
                  load.linear("mlp.shared_expert.down_proj", c.shared_width, c.hidden),
                  load.linear("mlp.shared_expert_gate", c.hidden, 1, {.by_name = true})},
        .norm_offset = 1};
  }
};

}  // namespace berth
