// Trains GPT-2, such as distilbert/distilgpt2, on two devices: one pass over tokenized sequences.
#include <berth/berth.hpp>

#include <iostream>
#include <nlohmann/json.hpp>

using namespace berth;

template <class D>
struct dense {  // GPT-2's Conv1D: a linear layer whose weight is [in, out]
  BOOST_HANA_DEFINE_STRUCT(dense, (tensor<float, D>, weight), (tensor<float, D>, bias));
  auto operator()(const tensor<float, D>& x) const { return matmul(x, weight) + bias; }
};

template <class D>
struct block {
  struct attention {
    BOOST_HANA_DEFINE_STRUCT(attention, (dense<D>, c_attn), (dense<D>, c_proj));
  };
  struct feed_forward {
    BOOST_HANA_DEFINE_STRUCT(feed_forward, (dense<D>, c_fc), (dense<D>, c_proj));
  };
  BOOST_HANA_DEFINE_STRUCT(block, (layer_norm<float, D>, ln_1), (attention, attn),
                           (layer_norm<float, D>, ln_2), (feed_forward, mlp), (int, heads));

  tensor<float, D> operator()(const tensor<float, D>& x, const token_batch<D>& batch) const {
    const auto qkv = split(reshape(attn.c_attn(ln_1(x)), {x.shape()[0], 3L * heads, -1}), 1, 3);
    const auto mixed = causal_attention(qkv[0], qkv[1], qkv[2], batch.lengths);
    const auto y = x + attn.c_proj(reshape(mixed, x.shape()));
    return y + mlp.c_proj(gelu_tanh(mlp.c_fc(ln_2(y))));
  }
};

template <class A, class B>
struct gpt2 {  // the members have the checkpoint's names
  BOOST_HANA_DEFINE_STRUCT(gpt2, (embedding<float, A>, wte), (embedding<float, A>, wpe),
                           (std::vector<std::variant<block<A>, block<B>>>, h),
                           (layer_norm<float, B>, ln_f));

  template <class D>
  tensor<float, D> blocks_on(tensor<float, D> x, const token_batch<D>& batch) const {
    for (const auto& each : h)
      if (const auto* here = std::get_if<block<D>>(&each)) x = (*here)(x, batch);
    return x;
  }
};

template <Device A, Device B>
void train(const checkpoint& weights, const token_dataset& data, const char* out) {
  const nlohmann::json& config = weights.config();
  if (config.value("model_type", "") != "gpt2") throw file_error("the model is not a GPT-2");
  const float eps = config.at("layer_norm_epsilon");
  gpt2<A, B> model{{}, {}, {}, {{}, {}, eps}};
  for (int i = 0, layers = config.at("n_layer"), heads = config.at("n_head"); i < layers; ++i) {
    if (i < layers / 2)
      model.h.emplace_back(block<A>{{{}, {}, eps}, {}, {{}, {}, eps}, {}, heads});
    else
      model.h.emplace_back(block<B>{{{}, {}, eps}, {}, {{}, {}, eps}, {}, heads});
  }
  const model_file_options names{.prefix = "transformer", .allow_unused = true};
  for (const std::string& name : load_model(model, weights, names).unused)
    std::cerr << "unused: " << name << '\n';  // older checkpoints store their causal masks

  std::int64_t tokens = 0;  // of the whole step
  const auto steps = make_pipeline<token_batch<A>>(boost::hana::make_tuple(
      [&](const token_batch<A>& in) {
        return transfer<B>(model.blocks_on(model.wte(in.ids) + model.wpe(in.positions), in));
      },
      [&](const tensor<float, B>& x, const token_batch<B>& in) {
        return transfer<A>(model.ln_f(model.blocks_on(x, in)));  // back to the tied head
      },
      [&](const tensor<float, A>& x, const token_batch<A>& in) {
        return linear_cross_entropy(x, model.wte.weight, in.targets, {.n_items = tokens});
      }));
  adamw optimizer(parameters(model), {.learning_rate = 5e-5});
  for (std::size_t row = 0; row < data.size();) {
    std::vector<token_batch<A>> rows;  // four a step, each a micro-batch
    for (tokens = 0; row < data.size() && rows.size() < 4; ++row)
      tokens += rows.emplace_back(pack_rows<A>(std::vector{data[row]})).counted;
    const auto loss = steps.train(rows);
    optimizer.step();
    optimizer.zero_grad();
    std::cout << "loss " << std::to_string(to_scalar(loss)) << '\n';
  }
  save_model(out, model, config, names);
}

int main(int count, char** words) try {
  if (count != 4) throw usage_error("usage: gpt2 MODEL_FOLDER DATA.jsonl OUT_FOLDER");
  if (gpu_count() == 1) bind_devices("cuda:0,cuda:0");
  const auto run = gpu_count() == 0 ? train<cpu<0>, cpu<1>> : train<gpu<0>, gpu<1>>;
  run(checkpoint(words[1]), token_dataset(words[2]), words[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
