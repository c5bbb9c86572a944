// Checking attention's shapes and options.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_node.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  const attention_options& options) {
  const char* name = "scaled_dot_product_attention";
  const attention_rows rows = checked_rows(name, q.value.extents, k.value.extents, v.value.extents,
                                           options.lengths, &options.key_lengths);
  const attention_rule rule = checked_rule(name, options, q.value.extents[-1]);
  return attention_node(name, {q, k, v}, rows, rule, attention_engine::of(q.value.place()));
}

BERTH_OUT_OF_LINE variable attend_causally(const variable& q, const variable& k, const variable& v,
                                           const std::vector<i64>& lengths) {
  const char* name = "causal_attention";
  const attention_rows rows =
      checked_rows(name, q.value.extents, k.value.extents, v.value.extents, lengths);
  return attention_node(name, {q, k, v}, rows, {.scale = usual_scale(q.value.extents[-1])},
                        attention_engine::of(q.value.place()));
}

}  // namespace berth::detail
