// The two halves of a transformer's block, each one node of the graph:
//
//   x + outer(middle(inner(norm(x))))
//
// One node lays out all arrays in between. So the projections get their margins, the norm leaves a
// copy of x for the last GEMM to add to, and attention reads q, k and v where one GEMM put them.
#pragma once

#include <berth/nn/detail/layer_data.hpp>

namespace berth::detail {

struct sublayer_data {
  norm_data norm;
  layer_group inner, outer;
};

/// `inner` has q, k and v.
struct attention_sublayer_data : sublayer_data {
  norm_data q_norm, k_norm;  ///< optional
};

/// Moves frozen, plain weights of a group into one matrix. It leaves any others as they are.
void join_weights(layer_group& group);

/// x is [tokens, hidden], `rotary` is [tokens, head size], and `keys` are those of dropout, if any.
variable attention_sublayer(const variable& x, const attention_sublayer_data& layers,
                            const array& rotary, const std::vector<i64>& lengths,
                            const array& keys);

/// `inner` has the gate and `up`. With `only_graph` the result's elements are not computed: it
/// serves only to start a backward pass.
variable feed_forward_sublayer(const variable& x, const sublayer_data& layers, const array& keys,
                               bool only_graph);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/nn/detail/impl/sublayer.hpp>
#endif
