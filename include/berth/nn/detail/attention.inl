// Checks attention's shapes and options, and chooses between the KV cache and the graph.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_pass.hpp>
#include <berth/nn/detail/block_state.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  const attention_options& options, variable* lse) {
  const char* name = lse != nullptr ? "attention_with_lse" : "scaled_dot_product_attention";
  const sequence_lengths sequences =
      checked_sequences(name, q.value.extents, k.value.extents, v.value.extents, options.lengths,
                        &options.key_lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  return attention_node(name, {q, k, v}, sequences, rule, attention_engine::of(q.value.place()),
                        lse);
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
