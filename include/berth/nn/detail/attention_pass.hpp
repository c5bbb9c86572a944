// One forward and backward pass of attention on arrays, by the fastest path that takes them.
#pragma once

#include <berth/nn/attention_engine.hpp>

namespace berth::detail {

/// Checks shapes of the form [..., tokens, heads, d]. Without `lengths`, leading axes are rows.
inline std::vector<i64> checked_lengths(const shape& queries, const shape& keys,
                                        const shape& values, std::vector<i64> lengths) {
  const int rank = queries.rank();
  require(rank >= 3 && keys == values && keys.rank() == rank &&
              axes(keys, 0, rank - 2) == axes(queries, 0, rank - 2) && keys[-1] == queries[-1] &&
              keys[-2] > 0 && queries[-2] % keys[-2] == 0,
          "causal_attention: the shapes ", queries, ", ", keys, " and ", values,
          " are not [..., tokens, heads, d] with the queries' heads a multiple of the keys'");
  const i64 tokens = axes(queries, 0, rank - 2).elements();
  if (lengths.empty())
    lengths.assign(static_cast<std::size_t>(axes(queries, 0, rank - 3).elements()), queries[-3]);
  const i64 covered = std::accumulate(lengths.begin(), lengths.end(), i64{0});
  require(covered == tokens &&
              std::all_of(lengths.begin(), lengths.end(), [](i64 length) { return length >= 0; }),
          "causal_attention: the lengths add up to ", covered, ", but there are ", tokens,
          " tokens, or one is negative");
  return lengths;
}

/// The arrays are [tokens, heads, d], and only their first axis may have gaps.
class attention_pass {
 public:
  /// `data` has q, k, v and out. `engine` is optional.
  attention_pass(const attention_arrays& data, const std::vector<i64>& lengths,
                 attention_engine* engine) {
    if (data.q.elements() == 0) return;
    const profiler_range range("attention");
    if (engine != nullptr) fused_ = engine->prepare(data, lengths);
    if (!fused_) blocked_.emplace(data.q.place(), lengths);
  }

  /// Whether `backward` needs `out`.
  bool needs_result() const { return fused_.has_value(); }

  void forward(const attention_arrays& data) {
    const profiler_range range("attention");
    if (fused_) fused_->forward(data);
    if (blocked_) blocked_->forward(data);
  }

  void backward(const attention_arrays& data) const {
    const profiler_range range("attention");
    if (fused_) return fused_->backward(data);
    if (blocked_) return blocked_->backward(data);
    for (const array& unused : {data.dk, data.dv}) map_into(unused, formula::copy, 0.0F);
  }

 private:
  std::optional<fused_attention> fused_;
  std::optional<blocked_attention> blocked_;
};

}  // namespace berth::detail
