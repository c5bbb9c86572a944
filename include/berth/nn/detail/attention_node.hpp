// Attention as a node of the graph.
#pragma once

#include <berth/nn/detail/attention_pass.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// q, k and v are [..., tokens, heads, d], and fit `rows`. `engine` is optional.
inline variable attention_node(const char* name, const std::array<variable, 3>& given,
                               const sequence_lengths& rows, const attention_rule& rule,
                               attention_engine* engine) {
  const auto packed = [](const variable& x) {
    return reshape_variable(x, around(x.value.extents, x.value.rank() - 2));
  };
  const variable q = packed(given[0]), k = packed(given[1]), v = packed(given[2]);
  const attention_arrays data{.q = as_dense(q.value),
                              .k = as_dense(k.value),
                              .v = as_dense(v.value),
                              .out = allocate_like(q.value)};
  attention_pass pass(data, rows, rule, engine);
  pass.forward(data);
  std::array<saved, 4> kept{q.value, k.value, v.value, pass.needs_result() ? data.out : array{}};
  auto backward = [pass = std::move(pass), kept = std::move(kept)](const array& gradient,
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
  };
  return reshape_variable(
      record(name, data.out, {q.origin, k.origin, v.origin}, std::move(backward)),
      given[0].value.extents);
}

}  // namespace berth::detail
