// Attention as a node of the graph.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_pass.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable attend_packed(const variable& q, const variable& k, const variable& v,
                                         const std::vector<i64>& lengths,
                                         attention_engine* engine) {
  const attention_arrays data{.q = as_dense(q.value),
                              .k = as_dense(k.value),
                              .v = as_dense(v.value),
                              .out = allocate_like(q.value)};
  attention_pass pass(data, lengths, engine);
  pass.forward(data);
  std::array<saved, 4> kept{q.value, k.value, v.value, pass.needs_result() ? data.out : array{}};
  return record("causal_attention", data.out, {q.origin, k.origin, v.origin},
                [pass = std::move(pass), kept = std::move(kept)](const array& gradient,
                                                                 gradient_sink& inputs) {
                  attention_arrays all{.q = as_dense(*kept[0]),
                                       .k = as_dense(*kept[1]),
                                       .v = as_dense(*kept[2]),
                                       .out = *kept[3],
                                       .d_out = as_dense(gradient),
                                       .dq = allocate_like(*kept[0]),
                                       .dk = allocate_like(*kept[1]),
                                       .dv = allocate_like(*kept[2])};
                  pass.backward(all);
                  inputs.add(0, std::move(all.dq));
                  inputs.add(1, std::move(all.dk));
                  inputs.add(2, std::move(all.dv));
                });
}

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  std::vector<i64> lengths) {
  const shape& queries = q.value.extents;
  lengths = checked_lengths(queries, k.value.extents, v.value.extents, std::move(lengths));
  const i64 tokens = axes(queries, 0, queries.rank() - 2).elements();
  const auto packed = [&](const variable& x) {
    return reshape_variable(x, {tokens, x.value.extents[-2], queries[-1]});
  };
  return reshape_variable(attend_packed(packed(q), packed(k), packed(v), lengths,
                                        attention_engine::of(q.value.place())),
                          queries);
}

}  // namespace berth::detail
