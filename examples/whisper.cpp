// Fine-tunes Whisper on two devices and any number of ranks. docs/own-models.md has the data.
#include <berth/berth.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
using namespace berth;

template <class D, class X = tensor<float, D>>
struct attention {
  BOOST_HANA_DEFINE_STRUCT(attention, (linear<float, D>, q_proj), (linear<float, D>, k_proj),
                           (linear<float, D>, v_proj), (linear<float, D>, out_proj));
  X operator()(const X& x, const X& memory, bool causal) const {
    const auto heads = [](const X& y) { return reshape(y, {y.shape()[0], -1, 64}); };
    const auto q = heads(q_proj(x)), k = heads(k_proj(memory)), v = heads(v_proj(memory));
    return out_proj(reshape(scaled_dot_product_attention(q, k, v, {.causal = causal}), x.shape()));
  }
};

template <class D, class Norm = layer_norm<float, D>, class Dense = linear<float, D>>
struct layer {
  BOOST_HANA_DEFINE_STRUCT(layer, (std::optional<Norm>, encoder_attn_layer_norm), (Dense, fc1),
                           (std::optional<attention<D>>, encoder_attn), (attention<D>, self_attn),
                           (Norm, self_attn_layer_norm), (Norm, final_layer_norm), (Dense, fc2));
  tensor<float, D> operator()(tensor<float, D> x, const tensor<float, D>& audio = {}) const {
    const auto normed = self_attn_layer_norm(x);
    x = x + self_attn(normed, normed, /*causal=*/audio.has_value());
    if (encoder_attn) x = x + (*encoder_attn)((*encoder_attn_layer_norm)(x), audio, false);
    return x + fc2(gelu(fc1(final_layer_norm(x))));
  }
};

template <class A, class B, class Table = embedding<float, B>, class Norm = layer_norm<float, B>>
struct whisper {  // the members have the checkpoint's names
  struct audio {
    BOOST_HANA_DEFINE_STRUCT(audio, (convolution<float, A>, conv1), (convolution<float, A>, conv2),
                             (embedding<float, A>, embed_positions), (Norm, layer_norm),
                             (std::vector<std::variant<layer<A>, layer<B>>>, layers));
  };
  struct text {
    BOOST_HANA_DEFINE_STRUCT(text, (Table, embed_tokens), (Table, embed_positions),
                             (std::vector<layer<B>>, layers), (Norm, layer_norm));
  };
  BOOST_HANA_DEFINE_STRUCT(whisper, (audio, encoder), (text, decoder));
};

template <Device A, Device B, class Clip = std::pair<tensor<float, A>, tensor<int64_t, A>>>
void train(const checkpoint& weights, const safetensors_file& data, const char* out) {
  whisper<A, B> model{};
  auto& [enc, dec] = model;
  const std::size_t depth = weights.config().at("encoder_layers"), half = depth / 2;
  enc.conv1.options = {.padding = 1}, enc.conv2.options = {.stride = 2, .padding = 1};
  enc.layers.resize(half, layer<A>{}), enc.layers.resize(depth, layer<B>{});
  dec.layers.resize(weights.config().at("decoder_layers"));
  for (auto& each : dec.layers) each.encoder_attn.emplace(), each.encoder_attn_layer_norm.emplace();
  load_model(model, weights, {.prefix = "model"});  // quantized matrices are frozen
  enc.embed_positions = detach(enc.embed_positions);
  int64_t tokens = 0;  // of the whole step, over all ranks
  const auto first = [&](const Clip& in) {
    auto x = transpose(gelu(enc.conv2(gelu(enc.conv1(in.first))))) + enc.embed_positions.weight;
    for (std::size_t i = 0; i < half; ++i) x = std::get<layer<A>>(enc.layers[i])(x);
    return transfer<B>(x);
  };
  const auto second = [&](tensor<float, B> x, const auto& in) {
    for (std::size_t i = half; i < depth; ++i) x = std::get<layer<B>>(enc.layers[i])(x);
    const auto audio = enc.layer_norm(x), head = dec.embed_tokens.weight;
    const auto ids = maximum(in.second, 0);  // padding is -100
    x = dec.embed_tokens(ids) + dec.embed_positions(arange<int64_t, B>(ids.size()));
    for (const auto& each : dec.layers) x = each(x, audio);
    return linear_cross_entropy(dec.layer_norm(x), head, in.second,
                                {.shift = true, .n_items = tokens});
  };
  const auto steps = make_pipeline<Clip>(boost::hana::make_tuple(first, second));
  const auto features = data.load<float, cpu<0>>("input_features");
  const auto labels = data.load<int64_t, cpu<0>>("labels");
  const bool packed = dec.layers.at(0).fc1.weight.is_quantized();  // then only the rest is saved
  const communicator<B> ranks;
  adamw optimizer(parameters(model), {.learning_rate = 1e-5});
  gradient_reducer reducer(optimizer.parameters());
  for (int64_t at = 0, end = 0; (end = std::min(at + 8, labels.shape()[0])) > at; at = end) {
    tokens = to_scalar(sum(slice(slice(labels, 0, at, end), 1, 1, labels.shape()[1]) >= 0));
    std::vector<Clip> own;  // each a micro-batch
    for (int64_t i = at + ranks.rank(); i < end; i += ranks.size())
      own.emplace_back(transfer<A>(features[i]), transfer<A>(labels[i]));
    const auto loss = ranks.all_reduce(steps.train(own));
    reducer.finish(), optimizer.step(), optimizer.zero_grad();
    if (ranks.rank() == 0) std::cout << "loss " << std::to_string(to_scalar(loss)) << '\n';
  }
  if (ranks.rank() == 0 && !packed) save_model(out, model, weights.config(), {.prefix = "model"});
  if (ranks.rank() == 0 && packed) save_model(out, parameters(model), nlohmann::json::object());
}

int main(int count, char** words) try {
  if (count < 4 || count > 5) throw usage_error("usage: whisper MODEL DATA.safetensors OUT [nf4]");
  const auto format = count == 5 ? std::optional(parse_quant_format(words[4])) : std::nullopt;
  if (gpu_count() == 1) bind_devices("cuda:0,cuda:0");
  const auto run = gpu_count() == 0 ? train<cpu<0>, cpu<1>> : train<gpu<0>, gpu<1>>;
  run(checkpoint(words[1], {.quantize = format}), safetensors_file(words[2]), words[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return abandon_ranks(), 1;
}
