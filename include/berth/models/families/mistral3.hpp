// The text model of Mistral 3's multimodal checkpoints, which is Mistral or Ministral 3. The latter
// has YaRN, and scales its queries up with their position.
#pragma once

#include <berth/models/families/mistral.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>

namespace berth {

struct mistral3 {
  static constexpr std::array model_types{"mistral3", "ministral3"};

  struct config : llama_family::config {
    float query_growth = 0;  ///< 0 for none
    float original_context = 1;
  };

  static config read_config(const config_reader& outer) {
    const config_reader file = outer.text_config();
    const std::string type = file.text("model_type", "mistral");
    file.refuse_if(type != "mistral" && type != "ministral" && type != "ministral3", "model_type");
    config c = type == "ministral3" ? read_ministral3(file) : config{mistral::read_config(file)};
    outer.read_wrapper(c, {.towers = {"vision_tower.", "multi_modal_projector."},
                           .decoder = "language_model.model.",
                           .head = "language_model.lm_head."});
    return c;
  }

  /// Each token's factor for its queries.
  template <class D>
  static tensor<float, D> make_context(const config& c, const token_batch<D>& batch) {
    if (c.query_growth == 0) return {};
    const auto whole =
        cast<std::int32_t>((cast<float>(batch.positions) + 0.5F) / c.original_context);
    return 1 + c.query_growth * log(1 + cast<float>(whole));
  }

  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    const transformer_block<T, D> block = llama_family::make_block(c, load, index);
    return [block](const tensor<T, D>& x, const sequence_context<D>& context,
                   const tensor<float, D>& query_scale) {
      auto attention = block.attention.as_residual();
      attention.mixer.query_scale = query_scale;
      return block.feed_forward(attention(x, context), context);
    };
  }

 private:
  static config read_ministral3(const config_reader& file) {
    config c{{file.common({.vocabulary = 131072,
                           .hidden = 4096,
                           .intermediate = 14336,
                           .blocks = 34,
                           .heads = 32,
                           .key_value_heads = 8,
                           .head_size = 128,
                           .norm_epsilon = 1e-5F,
                           .padding_id = 11})}};
    llama_family::require_silu(file);
    const char* key = file.active("rope_scaling") ? "rope_scaling" : "rope_parameters";
    file.check(file.has(key), key, "");
    c.rope = file.rope(c.head_size);
    c.windows = file.windows(c.blocks, std::nullopt, [](int /*block*/) { return true; });
    if (const config_reader rope = file.section(key); rope.active("llama_4_scaling_beta")) {
      c.query_growth = static_cast<float>(rope.positive("llama_4_scaling_beta"));
      c.original_context = static_cast<float>(rope.positive("original_max_position_embeddings"));
    }
    return c;
  }
};

}  // namespace berth
