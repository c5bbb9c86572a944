// Checking attention, and choosing between the fused and the blocked path.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/attention_engine.hpp>
#include <berth/tensor/graph.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE variable attend_packed(const variable& q, const variable& k, const variable& v,
                                         const std::vector<i64>& lengths,
                                         attention_engine* engine) {
  const profiler_range range("attention");
  if (q.value.elements() == 0) engine = nullptr;
  if (auto fused = engine != nullptr ? engine->prepare(q.value, k.value, lengths) : std::nullopt) {
    const array out = fused->forward(q.value, k.value, v.value);
    return record(
        "causal_attention", out, {q.origin, k.origin, v.origin},
        [pass = std::move(*fused), kept = std::array<saved, 4>{q.value, k.value, v.value, out}](
            const array& gradient, gradient_sink& inputs) {
          const profiler_range again("attention");
          auto gradients = pass.backward(*kept[0], *kept[1], *kept[2], *kept[3], gradient);
          for (std::size_t i = 0; i < 3; ++i) inputs.add(i, std::move(gradients[i]));
        });
  }
  return record("causal_attention", blocked_attention(q.value, k.value, v.value, lengths).forward(),
                {q.origin, k.origin, v.origin},
                [lengths, kept = std::array<saved, 3>{q.value, k.value, v.value}](
                    const array& gradient, gradient_sink& inputs) {
                  const profiler_range again("attention");
                  auto gradients =
                      blocked_attention(*kept[0], *kept[1], *kept[2], lengths).backward(gradient);
                  for (std::size_t i = 0; i < 3; ++i) inputs.add(i, std::move(gradients[i]));
                });
}

BERTH_OUT_OF_LINE variable attend(const variable& q, const variable& k, const variable& v,
                                  std::vector<i64> lengths) {
  const shape& queries = q.value.extents;
  const shape& keys = k.value.extents;
  const int rank = queries.rank();
  require(rank >= 3 && keys == v.value.extents && keys.rank() == rank &&
              axes(keys, 0, rank - 2) == axes(queries, 0, rank - 2) && keys[-1] == queries[-1] &&
              keys[-2] > 0 && queries[-2] % keys[-2] == 0,
          "causal_attention: the shapes ", queries, ", ", keys, " and ", v.value.extents,
          " are not [..., tokens, heads, d] with the queries' heads a multiple of the keys'");
  const i64 tokens = axes(queries, 0, rank - 2).elements();
  if (lengths.empty())
    lengths.assign(static_cast<std::size_t>(axes(queries, 0, rank - 3).elements()), queries[-3]);
  const i64 covered = std::accumulate(lengths.begin(), lengths.end(), i64{0});
  require(covered == tokens &&
              std::all_of(lengths.begin(), lengths.end(), [](i64 length) { return length >= 0; }),
          "causal_attention: the lengths add up to ", covered, ", but there are ", tokens,
          " tokens, or one is negative");
  const auto packed = [&](const variable& x) {
    return reshape_variable(x, {tokens, x.value.extents[-2], queries[-1]});
  };
  return reshape_variable(attend_packed(packed(q), packed(k), packed(v), lengths,
                                        attention_engine::of(q.value.place())),
                          queries);
}

}  // namespace berth::detail
