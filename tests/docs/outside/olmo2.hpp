// The family of docs/families.md.
#pragma once

#include <berth/berth.hpp>

namespace outside {

using namespace berth;

struct olmo2 {
  static constexpr std::array model_types{"olmo2"};

  using config = decoder_config;

  static config read_config(const config_reader& file) {
    config c = file.common({.norm_epsilon = 1e-5F});
    c.rope = file.rope(c.head_size);
    file.refuse_if(file.flag("attention_bias"), "attention_bias");
    file.refuse_if(file.text("hidden_act", "silu") != "silu", "hidden_act");
    return c;
  }

  template <class T, class D>
  struct block {
    linear<T, D> q, k, v, o, gate, up, down;
    rms_norm<T, D> q_norm, k_norm, attention_norm, mlp_norm;

    tensor<T, D> operator()(const tensor<T, D>& x, const sequence_context<D>& context) const {
      const auto& keys = context.dropout_keys;
      const auto heads = [&](const tensor<T, D>& y) {
        return reshape(y, {x.shape()[0], -1, context.rotary.shape()[1]});
      };
      const auto mixed =
          cached_attention(rope(heads(q_norm(q(x, keys))), context.rotary),
                           rope(heads(k_norm(k(x, keys))), context.rotary), heads(v(x, keys)),
                           context.cache, {.lengths = context.lengths});
      const auto y = x + attention_norm(o(reshape(mixed, {x.shape()[0], -1}), keys));
      return y + mlp_norm(down.gated(gate(y, keys), up(y, keys), keys));
    }
  };

  template <class T, class D>
  static block<T, D> make_block(const config& c, layer_loader<T, D>& load, int /*index*/) {
    const std::int64_t queries = c.heads * c.head_size;
    const std::int64_t keys = c.key_value_heads * c.head_size;
    return {load.linear("self_attn.q_proj", c.hidden, queries),
            load.linear("self_attn.k_proj", c.hidden, keys),
            load.linear("self_attn.v_proj", c.hidden, keys),
            load.linear("self_attn.o_proj", queries, c.hidden),
            load.linear("mlp.gate_proj", c.hidden, c.intermediate),
            load.linear("mlp.up_proj", c.hidden, c.intermediate),
            load.linear("mlp.down_proj", c.intermediate, c.hidden),
            load.norm("self_attn.q_norm", queries),
            load.norm("self_attn.k_norm", keys),
            load.norm("post_attention_layernorm", c.hidden),
            load.norm("post_feedforward_layernorm", c.hidden)};
  }
};

}  // namespace outside
