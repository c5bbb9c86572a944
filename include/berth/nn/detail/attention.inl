// Checking attention's shapes and options.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_cache.hpp>
#include <berth/nn/detail/attention_node.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  const attention_options& options) {
  const char* name = "scaled_dot_product_attention";
  const sequence_lengths rows =
      checked_rows(name, q.value.extents, k.value.extents, v.value.extents, options.lengths,
                   &options.key_lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  return attention_node(name, {q, k, v}, rows, rule, attention_engine::of(q.value.place()));
}

BERTH_OUT_OF_LINE variable attend_causally(const variable& q, const variable& k, const variable& v,
                                           const std::vector<i64>& lengths) {
  const char* name = "causal_attention";
  const sequence_lengths rows =
      checked_rows(name, q.value.extents, k.value.extents, v.value.extents, lengths);
  return attention_node(name, {q, k, v}, rows, {.scale = usual_scale(q.value.extents[-1])},
                        attention_engine::of(q.value.place()));
}

BERTH_OUT_OF_LINE variable attend_with_cache(const variable& q, const variable& k,
                                             const variable& v, attention_cache* cache,
                                             attention_options options) {
  const char* name = "cached_attention";
  require(q.value.rank() == 3, name, ": q has shape ", q.value.extents, ", not [tokens, heads, d]");
  require(options.key_lengths.empty(), name, ": the cache knows the keys, so give no key_lengths");
  options.causal = true;
  const sequence_lengths rows =
      checked_rows(name, q.value.extents, k.value.extents, v.value.extents, options.lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  if (cache != nullptr) {
    const attention_arrays data{.q = as_dense(q.value),
                                .k = as_dense(k.value),
                                .v = as_dense(v.value),
                                .out = allocate_like(q.value)};
    if (cache->take(data, rows, rule)) return data.out;
  }
  return attention_node(name, {q, k, v}, rows, rule, attention_engine::of(q.value.place()));
}

}  // namespace berth::detail
