// Checks attention's shapes and options, and chooses between the KV cache and the graph.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_pass.hpp>
#include <berth/nn/detail/block_state.hpp>

namespace berth::detail {

/// A mask or a bias as [sequences, heads, queries, keys], where all but the keys may have extent 1.
BERTH_LAZY inline variable as_bias(const char* name, variable mask, const shape& q,
                                   const shape& k) {
  const shape sequences = axes(q, 0, q.rank() - 3);
  if (mask.value.type == dtype::boolean) {
    require(mask.value.extents == appended(sequences, {k[-3]}), name,
            ": the key padding mask has shape ", mask.value.extents, ", not ",
            appended(sequences, {k[-3]}),
            "; for a mask by query or head, pass a bias of 0 and -infinity");
    const array bias = allocate(mask.value.place(), dtype::f32, mask.value.extents);
    map_into(bias, formula::select, mask.value, 0.0F, -infinity);
    return reshaped(bias, {sequences.elements(), 1, 1, k[-3]});
  }
  const shape scores = appended(sequences, {q[-2], q[-3], k[-3]});
  shape own = mask.value.extents;
  require(broadcast(name, own, scores) == scores, name, ": a bias of shape ", own,
          " does not broadcast to the scores, which have shape ", scores);
  while (own.rank() < scores.rank()) own = appended({1}, own);
  const bool shared = axes(own, 0, sequences.rank()).elements() == 1;
  const shape each{own[-3], own[-2], k[-3]};
  mask = expand_variable(reshape_variable(mask, own),
                         appended(shared ? axes(own, 0, sequences.rank()) : sequences, each));
  mask = reshape_variable(mask, appended({shared ? 1 : sequences.elements()}, each));
  return mask.value.strides[3] == 1 ? mask : copy_variable(mask);
}

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  const attention_options& options, variable* lse,
                                  const variable& mask) {
  const char* name = lse != nullptr ? "attention_with_lse" : "scaled_dot_product_attention";
  const sequence_lengths sequences =
      checked_sequences(name, q.value.extents, k.value.extents, v.value.extents, options.lengths,
                        &options.key_lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  require(!mask || (options.lengths.empty() && options.key_lengths.empty()), name,
          ": a mask is for sequences along the leading axes, so give no lengths");
  return attention_node(name, {q, k, v}, sequences, rule, attention_engine::of(q.value.place()),
                        lse, mask ? as_bias(name, mask, q.value.extents, k.value.extents) : mask);
}

BERTH_OUT_OF_LINE variable attend_causally(const char* name, const variable& q, const variable& k,
                                           const variable& v, attention_options options,
                                           block_state* cache, variable* lse) {
  require(cache == nullptr || q.value.rank() == 3, name, ": q has shape ", q.value.extents,
          ", not [tokens, heads, d]");
  require(options.key_lengths.empty(), name, ": the cache knows the keys, so give no key_lengths");
  options.causal = true;
  const sequence_lengths sequences =
      checked_sequences(name, q.value.extents, k.value.extents, v.value.extents, options.lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  if (cache != nullptr) {
    const attention_arrays data = forward_arrays(q.value, k.value, v.value, lse != nullptr);
    if (cache->attend(data, sequences, rule)) {
      if (lse != nullptr) *lse = data.lse;
      return data.out;
    }
  }
  return attention_node(name, {q, k, v}, sequences, rule, attention_engine::of(q.value.place()),
                        lse);
}

}  // namespace berth::detail
