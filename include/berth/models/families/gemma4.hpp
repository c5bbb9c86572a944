// Gemma 4's text model, alone or in a multimodal checkpoint. Full-attention blocks have wider heads
// than windowed ones. The small sizes add per-layer embeddings and share keys and values between
// blocks, and one size has experts beside each MLP.
#pragma once

#include <berth/models/layer_loader.hpp>
#include <berth/nn/per_layer_embedding.hpp>
#include <berth/ops/index.hpp>

#include <array>

namespace berth {

struct gemma4 {
  static constexpr std::array model_types{"gemma4_text", "gemma4"};

  struct block_config {
    std::int64_t head_size = 0, key_value_heads = 0, intermediate = 0;
    bool keys_are_values = false;
    kv_sharing sharing = kv_sharing::none;
  };

  struct config : decoder_config {
    std::vector<block_config> each{};
    bool attention_bias = false;
    std::int64_t per_layer_width = 0, per_layer_vocabulary = 0;  ///< a width of 0 for none
    std::int64_t active_experts = 0, expert_width = 0;
  };

  static config read_config(const config_reader& outer) {
    const config_reader file = outer.text_config();
    config c{file.common({.vocabulary = 262144,
                          .hidden = 2304,
                          .intermediate = 9216,
                          .blocks = 30,
                          .heads = 8,
                          .key_value_heads = 4,
                          .head_size = 256,
                          .tied = true,
                          .padding_id = 0},
                         /*reads_blocks=*/true)};
    const std::string activation = file.text("hidden_activation", "gelu_pytorch_tanh");
    file.refuse_if(activation != "gelu_pytorch_tanh" && activation != "gelu_new",
                   "hidden_activation");
    file.refuse_if(file.text("use_bidirectional_attention", "vision") != "vision",
                   "use_bidirectional_attention");
    c.embedding_scale = static_cast<float>(std::sqrt(c.hidden));
    c.logit_softcap =
        static_cast<float>(file.positive_or_off("final_logit_softcapping", {}).value_or(0));
    c.attention_bias = file.flag("attention_bias");
    c.windows = file.windows(c.blocks, 512, [](int block) { return (block + 1) % 6 != 0; });
    c.windows.back().reset();
    read_heads(file, c);
    read_sharing(file, c);
    c.window_rope = file.rope(c.head_size, {.layer_type = "sliding_attention"});
    c.rope = file.rope(
        c.each.back().head_size,
        {.layer_type = "full_attention", .default_theta = 1e6, .default_proportion = 0.25});
    c.per_layer_width = file.count("hidden_size_per_layer_input", 256, 0);
    c.per_layer_vocabulary = file.count("vocab_size_per_layer_input", 262144, 0);
    file.check(c.per_layer_width == 0 || c.per_layer_vocabulary >= c.vocabulary,
               "vocab_size_per_layer_input", ", which is less than vocab_size");
    if (file.flag("enable_moe_block")) {
      c.experts = file.count("num_experts");
      file.check(c.experts <= 4096, "num_experts", "; the limit is 4096");
      c.active_experts = file.count("top_k_experts");
      file.check(c.active_experts <= c.experts, "top_k_experts", ", but there are fewer experts");
      c.expert_width = file.count("moe_intermediate_size");
    }
    outer.read_wrapper(c, {.towers = {"model.vision_tower.", "model.audio_tower.",
                                      "model.embed_vision.", "model.embed_audio."}});
    return c;
  }

  template <class T, class D>
  struct activations {
    BOOST_HANA_DEFINE_STRUCT(activations, (tensor<T, D>, hidden),
                             (tensor<T, D>, per_layer),  ///< [tokens, blocks, width]
                             (tensor<T, D>, window_kv), (tensor<T, D>, full_kv));
  };

  template <class T, class D>
  static auto make_embedding(const config& c, layer_loader<T, D>& load) {
    std::optional<per_layer_embedding<T, D>> second;
    if (const std::int64_t all = c.blocks * c.per_layer_width; all > 0) {
      second = {{load.values("model.embed_tokens_per_layer.weight", {c.per_layer_vocabulary, all},
                             std::nullopt),
                 c.padding_id},
                load.linear("model.per_layer_model_projection", c.hidden, all),
                load.norm("model.per_layer_projection_norm", c.per_layer_width)};
    }
    return [second](const tensor<T, D>& x, const token_batch<D>& batch) {
      return activations<T, D>{
          x, second ? (*second)(x, batch.ids, batch.dropout_keys) : tensor<T, D>{}, {}, {}};
    };
  }

  /// The dense MLP's second half, plus the experts. They and their router read the sublayer's `x`.
  template <class T, class D>
  struct mlp_and_experts {
    linear<T, D> down, router;
    experts<T, D> layer;
    rms_norm<T, D> dense_norm, router_norm, input_norm, output_norm;
    tensor<T, D> expert_scales;
    std::int64_t active;

    tensor<T, D> operator()(const tensor<T, D>& gate_up, const sequence_context<D>& context,
                            const tensor<T, D>& x) const {
      const auto& keys = context.dropout_keys;
      const auto dense = down(gated_mixer{gate_activation::gelu_tanh}(gate_up, context), keys);
      const float root = std::sqrt(static_cast<float>(x.shape()[1]));
      const auto routes = route(router(router_norm(x) / root, keys), active, true);
      const auto scales = embed(unsqueeze(cast<float>(expert_scales), 1), routes.chosen);
      const auto mixed = layer(input_norm(x), routes.chosen,
                               routes.weights * reshape(scales, routes.weights.shape()));
      return dense_norm(dense) + output_norm(report_routing(mixed, routes, router, context));
    }
  };

  template <class T, class D>
  struct block {
    int index;
    residual_sublayer<T, D, attention_mixer<T, D>> attention;
    feed_forward_sublayer<T, D> mlp;
    tensor<T, D> output_scale;
    std::optional<residual_sublayer<T, D, mlp_and_experts<T, D>>> sparse{};  ///< replaces `mlp`
    std::optional<per_layer_gate<T, D>> per_layer{};

    activations<T, D> operator()(activations<T, D> x, const sequence_context<D>& context) const {
      tensor<T, D> y =
          attention(x.hidden, context, attention.mixer.window ? x.window_kv : x.full_kv);
      y = sparse ? (*sparse)(y, context, y) : mlp(y, context);
      if (per_layer) {
        const auto own = squeeze(slice(x.per_layer, 1, index, index + 1), 1);
        y = (*per_layer)(y, own, context.dropout_keys);
      }
      x.hidden = y * output_scale;
      return x;
    }
  };

  template <class T, class D>
  static block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    const std::int64_t width = c.each[static_cast<std::size_t>(index)].intermediate;
    const auto norm = [&](const char* name) { return load.norm(name, c.hidden); };
    block<T, D> made{
        index,
        make_attention(c, load, index),
        {.norm = norm("pre_feedforward_layernorm"),
         .inputs = load.linears({{"mlp.gate_proj", width}, {"mlp.up_proj", width}}, c.hidden),
         .output = load.linear("mlp.down_proj", width, c.hidden),
         .output_norm = norm("post_feedforward_layernorm"),
         .activation = gate_activation::gelu_tanh},
        load.buffer("layer_scalar", {1}, 1)};
    if (c.per_layer_width > 0) {
      made.per_layer = {load.linear("per_layer_input_gate", c.hidden, c.per_layer_width),
                        load.linear("per_layer_projection", c.per_layer_width, c.hidden),
                        norm("post_per_layer_input_norm")};
    }
    if (c.experts == 0) return made;
    const mlp_and_experts<T, D> both{
        made.mlp.output,
        load.linear("router.proj", c.hidden, c.experts, {.by_name = true}),
        load.experts("experts", {c.experts, c.active_experts, c.hidden, c.expert_width},
                     {.stacked = true, .gate = {gate_activation::gelu_tanh}}),
        norm("post_feedforward_layernorm_1"),
        {load.values("router.scale", {c.hidden}, 1.0F), c.norm_epsilon},
        norm("pre_feedforward_layernorm_2"),
        norm("post_feedforward_layernorm_2"),
        load.values("router.per_expert_scale", {c.experts}, 1.0F),
        c.active_experts};
    made.sparse = {made.mlp.norm, made.mlp.inputs, both, {}, made.mlp.output_norm};
    return made;
  }

 private:
  template <class T, class D>
  static residual_sublayer<T, D, attention_mixer<T, D>> make_attention(const config& c,
                                                                       layer_loader<T, D>& load,
                                                                       int index) {
    const block_config& own = c.each[static_cast<std::size_t>(index)];
    const std::int64_t size = own.head_size, queries = c.heads * size;
    attention_mixer<T, D> mixer{.query_norm = load.norm("self_attn.q_norm", size),
                                .window = c.window_of(index),
                                .scale = 1.0F,
                                .keys_are_values = own.keys_are_values,
                                .sharing = own.sharing};
    std::vector<linear_shape> inputs{{"self_attn.q_proj", queries}};
    if (own.sharing != kv_sharing::consumes) {
      inputs.push_back({"self_attn.k_proj", own.key_value_heads * size});
      if (!own.keys_are_values) inputs.push_back({"self_attn.v_proj", own.key_value_heads * size});
      mixer.key_norm = load.norm("self_attn.k_norm", size);
      mixer.value_norm = {ones<T, D>({size}), c.norm_epsilon};
    }
    const linear_options biased{.bias = c.attention_bias};
    return {load.norm("input_layernorm", c.hidden), load.linears(inputs, c.hidden, biased), mixer,
            load.linear("self_attn.o_proj", queries, c.hidden, biased),
            load.norm("post_attention_layernorm", c.hidden)};
  }

  /// transformers 5 writes `per_layer_config` in place of the two global keys.
  static void read_heads(const config_reader& file, config& c) {
    const bool one_matrix = file.flag("attention_k_eq_v"), listed = file.has("per_layer_config");
    for (int i = 0; i < c.blocks; ++i) {
      const bool full = !c.window_of(i);
      const config_reader own = file.of_block(i, {"head_dim", "num_key_value_heads"});
      block_config sizes{own.count("head_dim", c.head_size),
                         own.count("num_key_value_heads", c.key_value_heads), c.intermediate,
                         full && one_matrix};
      if (full && !listed) sizes.head_size = file.count("global_head_dim", 512);
      if (full && !listed && one_matrix)
        sizes.key_value_heads = file.count("num_global_key_value_heads", c.key_value_heads);
      file.check(sizes.head_size % 2 == 0 && sizes.head_size <= 1 << 16,
                 listed ? "per_layer_config" : "global_head_dim",
                 ", but RoPE needs an even head size, of 2 to 65536");
      file.check(c.heads % sizes.key_value_heads == 0,
                 listed ? "per_layer_config" : "num_global_key_value_heads",
                 ", but the KV heads must divide num_attention_heads");
      c.each.push_back(sizes);
    }
    for (int i = 0; const block_config& own : c.each) {  // each kind of block has one rotary table
      file.refuse_if(own.head_size != (c.window_of(i++) ? c.head_size : c.each.back().head_size),
                     "per_layer_config");
    }
  }

  /// The last blocks use the keys and values of the last earlier block of their kind.
  static void read_sharing(const config_reader& file, config& c) {
    const char* key = "num_kv_shared_layers";
    const std::int64_t first = c.blocks - file.count(key, 0, 0);
    for (auto i = static_cast<int>(std::max<std::int64_t>(first, 0)); i < c.blocks; ++i) {
      auto source = static_cast<int>(first) - 1;
      while (source >= 0 && c.window_of(source) != c.window_of(i)) --source;
      file.check(source >= 0, key, ", which leaves a kind of block without keys and values");
      c.each[static_cast<std::size_t>(source)].sharing = kv_sharing::produces;
      block_config& own = c.each[static_cast<std::size_t>(i)];
      own.sharing = kv_sharing::consumes;
      if (file.flag("use_double_wide_mlp")) own.intermediate *= 2;
      for (const char* unused : {"k_proj.", "v_proj.", "k_norm."}) {
        c.names.unused_prefixes.push_back(c.names.blocks + "." + std::to_string(i) + ".self_attn." +
                                          unused);
      }
    }
  }
};

}  // namespace berth
