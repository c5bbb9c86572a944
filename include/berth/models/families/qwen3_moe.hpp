// Qwen3-MoE: Qwen3's attention, with experts in some or all blocks.
#pragma once

#include <berth/models/families/llama.hpp>

#include <algorithm>

namespace berth {

struct qwen3_moe {
  static constexpr std::array model_types{"qwen3_moe"};

  struct config : llama_family::config {
    std::int64_t active_experts = 0, expert_width = 0;
    bool renormalize = false;
    std::int64_t sparse_step = 1;
    std::vector<std::int64_t> dense_blocks{};

    bool is_sparse(int block) const {
      return experts > 0 && (block + 1) % sparse_step == 0 &&
             std::ranges::count(dense_blocks, block) == 0;
    }
  };

  static config read_config(const config_reader& file) {
    config c{{file.common({.vocabulary = 151936,
                           .hidden = 2048,
                           .intermediate = 6144,
                           .blocks = 24,
                           .heads = 32,
                           .key_value_heads = 4})}};
    llama_family::require_silu(file);
    c.rope = file.rope(c.head_size);
    if (file.flag("use_sliding_window"))
      c.windows = file.windows(c.blocks, 4096, [](int /*block*/) { return true; });
    c.qkv_bias = c.output_bias = file.flag("attention_bias");
    c.head_norms = true;

    c.active_experts = read_experts(file, c, 8);
    c.expert_width = file.count("moe_intermediate_size", 768);
    c.renormalize = file.flag("norm_topk_prob");
    c.sparse_step = file.count("decoder_sparse_step", 1);
    c.dense_blocks = file.counts("mlp_only_layers");
    return c;
  }

  /// Sets `experts` and `router_loss`, and returns the experts of each token.
  static std::int64_t read_experts(const config_reader& file, decoder_config& c,
                                   std::int64_t default_active, std::int64_t default_count = 128) {
    const char* key = file.has("num_local_experts") ? "num_local_experts" : "num_experts";
    c.experts = file.count(key, default_count, 0);
    file.check(c.experts == file.count("num_experts", c.experts, 0), key, ", unlike num_experts");
    file.check(c.experts <= 4096, key, "; the limit is 4096");
    const std::int64_t active = file.count("num_experts_per_tok", default_active);
    file.check(c.experts == 0 || active <= c.experts, "num_experts_per_tok",
               ", but there are fewer experts");
    const char* weight = "router_aux_loss_coef";
    if (file.flag("output_router_logits") && (!file.has(weight) || file.active(weight)))
      c.router_loss = file.positive(weight, 0.001);
    return active;
  }

  template <class T, class D>
  struct block {
    attention_sublayer<T, D> attention;
    std::optional<feed_forward_sublayer<T, D>> dense;
    std::optional<experts_sublayer<T, D>> sparse;

    tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
      const tensor<T, D> attended = attention(x, context);
      return sparse ? (*sparse)(attended, context) : dense.value()(attended, context);
    }
  };

  template <class T, class D>
  static block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    block<T, D> made{llama_family::make_attention(c, load, index), {}, {}};
    if (!c.is_sparse(index)) {
      made.dense = llama_family::make_feed_forward(c, load);
      return made;
    }
    made.sparse = experts_sublayer<T, D>{
        load.norm("post_attention_layernorm", c.hidden),
        {load.linear("mlp.gate", c.hidden, c.experts, {.router = true}),
         load.experts("mlp.experts", {c.experts, c.active_experts, c.hidden, c.expert_width}),
         c.active_experts, c.renormalize}};
    return made;
  }
};

}  // namespace berth
