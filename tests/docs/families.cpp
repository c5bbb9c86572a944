// The family of docs/families.md, from outside the library, against transformers.
#include <berth/berth.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/families.hpp>
#include <berth/models/generate.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <generation/scoring.hpp>
#include <parallel/llama_run.hpp>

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

TEST_CASE("a family from outside the library has the loss and gradient of transformers") {
  const auto folder = testing::fixtures() / "models/olmo2";
  const auto expected = nlohmann::json::parse(std::ifstream(folder / "expected.json"));
  const std::vector<std::int32_t> ids = expected["input_ids"];

  const decoder_weights<olmo2> weights = checkpoint(folder);
  const decoder<olmo2, float, cpu<0>, cpu<1>> model(weights, {.full = true, .recompute = true});

  const auto loss =
      model.make_pipeline().train({pack_rows<cpu<0>>(std::vector<token_row>{{ids, ids}})});
  CHECK(std::abs(to_scalar(loss) - expected["loss"].get<double>()) < 1e-5);
  CHECK(to_scalar(clip_grad_norm<cpu<0>>(model.parameters(), 1)) ==
        doctest::Approx(expected["grad_norm"].get<double>()).epsilon(1e-5));
}

TEST_CASE("a family from outside the library is quantized, adapted and planned") {
  using known_families = one_of<any_family, olmo2>;

  auto config = checkpoint(testing::fixtures() / "models/olmo2").config();
  config.update({{"vocab_size", 100}, {"hidden_size", 64}, {"intermediate_size", 192}});
  const decoder_weights<known_families> weights(config, 1, quant_format::nf4);
  CHECK(weights.lora_targets() == lora_options::all_projections());
  CHECK(weights.is_quantized("model.layers.1.mlp.up_proj.weight"));
  for (const bool recompute : {false, true}) {
    testing::check_estimate<float, cpu<0>, cpu<1>>(
        "olmo2", weights, {.lora = lora_options{.dropout = 0.1}, .recompute = recompute},
        {{80, 48}, {100}}, 1.3);
  }
}

TEST_CASE("a family from outside the library generates") {
  const decoder<olmo2, float, cpu<0>, cpu<1>> model(
      checkpoint(testing::fixtures() / "models/olmo2"));
  CHECK(testing::sampler_error<cpu<0>>(model, {{5, 9, 2}, {7}}, {.new_tokens = 6}) < 1e-4);
}
