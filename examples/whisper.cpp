// Fine-tunes Whisper on two devices and any number of ranks. docs/own-models.md explains.
#include <berth/berth.hpp>

#include <iostream>
#include <nlohmann/json.hpp>

using namespace berth;

template <class D>
using floats = tensor<float, D>;

template <class D>
struct attention {
  using dense = linear<float, D>;
  BOOST_HANA_DEFINE_STRUCT(attention, (dense, q_proj), (dense, k_proj), (dense, v_proj),
                           (dense, out_proj));
  floats<D> operator()(const floats<D>& x, const floats<D>& memory, bool causal) const {
    const auto heads = [](const floats<D>& y) { return reshape(y, {y.shape()[0], -1, 64}); };
    const auto q = heads(q_proj(x)), k = heads(k_proj(memory)), v = heads(v_proj(memory));
    return out_proj(reshape(scaled_dot_product_attention(q, k, v, {.causal = causal}), x.shape()));
  }
};

template <class D>
struct layer {
  using norm = layer_norm<float, D>;
  BOOST_HANA_DEFINE_STRUCT(layer, (norm, self_attn_layer_norm), (attention<D>, self_attn),
                           (std::optional<norm>, encoder_attn_layer_norm),
                           (std::optional<attention<D>>, encoder_attn), (norm, final_layer_norm),
                           (linear<float, D>, fc1), (linear<float, D>, fc2));
  floats<D> operator()(floats<D> x, const floats<D>& audio = {}) const {
    const auto normed = self_attn_layer_norm(x);
    x = x + self_attn(normed, normed, /*causal=*/audio.has_value());
    if (encoder_attn) x = x + (*encoder_attn)((*encoder_attn_layer_norm)(x), audio, false);
    return x + fc2(gelu(fc1(final_layer_norm(x))));
  }
};

template <class A, class B>
struct whisper {  // the members have the checkpoint's names
  struct audio_part {
    BOOST_HANA_DEFINE_STRUCT(audio_part, (convolution<float, A>, conv1),
                             (convolution<float, A>, conv2), (embedding<float, A>, embed_positions),
                             (std::vector<std::variant<layer<A>, layer<B>>>, layers),
                             (layer_norm<float, B>, layer_norm));
  };
  struct text_part {
    BOOST_HANA_DEFINE_STRUCT(text_part, (embedding<float, B>, embed_tokens),
                             (embedding<float, B>, embed_positions),
                             (std::vector<layer<B>>, layers), (layer_norm<float, B>, layer_norm));
  };
  BOOST_HANA_DEFINE_STRUCT(whisper, (audio_part, encoder), (text_part, decoder));
};
