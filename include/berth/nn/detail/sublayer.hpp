// The two halves of a transformer's block with their types erased:
//
//   x + output_norm(outer(middle(inner(norm(x)))))
//
// One node lays out all arrays in between. So the projections get their margins, the norm leaves a
// copy of x for the last GEMM to add to, and attention reads q, k and v where one GEMM put them.
#pragma once

#include <berth/nn/cache.hpp>
#include <berth/nn/detail/layer_data.hpp>

namespace berth::detail {

struct sublayer_data {
  norm_data norm;
  layer_group inner;
  linear_data outer;
  norm_data output_norm;  ///< optional
};

struct attention_settings {
  norm_data q_norm, k_norm;  ///< optional
  array rotary;              ///< [tokens, head size]
  attention_options options;
  attention_cache* cache = nullptr;
  std::optional<i64> head_size, rotary_size;
};

template <class Norm>
norm_data erase_norm(const Norm& norm, float offset) {
  return norm.weight.has_value() ? norm_data{access::of(norm.weight), norm.epsilon, offset}
                                 : norm_data{};
}

template <class Sublayer>
sublayer_data erase_sublayer(const Sublayer& layers) {
  sublayer_data data{{access::of(layers.norm.weight), layers.norm.epsilon, layers.norm_offset},
                     {},
                     access::of(layers.output),
                     erase_norm(layers.output_norm, layers.norm_offset)};
  for (const auto& layer : layers.inputs) data.inner.push_back(access::of(layer));
  return data;
}

// x is [tokens, hidden], and `keys` are those of dropout, if any.

variable attention_half(const variable& x, const sublayer_data& layers,
                        const attention_settings& settings, const array& keys);

variable feed_forward_half(const variable& x, const sublayer_data& layers, gate_curve curve,
                           const array& keys);

}  // namespace berth::detail
