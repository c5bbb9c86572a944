// One forward and backward pass of attention on arrays, by the fastest path that takes them.
#pragma once

#include <berth/nn/detail/attention_engine.hpp>
#include <berth/nn/detail/flash_attention.hpp>

#include <cmath>

namespace berth::detail {

inline float usual_scale(i64 head_size) { return 1 / std::sqrt(static_cast<float>(head_size)); }

/// The lengths of the rows of `x`, which is [..., tokens, heads, d]: by default its leading axes.
inline std::vector<i64> checked_lengths(const char* operation, const char* what, const shape& x,
                                        std::vector<i64> lengths) {
  const i64 tokens = axes(x, 0, x.rank() - 2).elements();
  if (lengths.empty())
    lengths.assign(static_cast<std::size_t>(axes(x, 0, x.rank() - 3).elements()), x[-3]);
  i64 covered = 0;
  for (const i64 length : lengths) {
    require(length >= 0 && !__builtin_add_overflow(covered, length, &covered), operation,
            ": one of the ", what, " is ", length, ", which is negative or too large");
  }
  require(covered == tokens, operation, ": the ", what, " add up to ", covered, ", but there are ",
          tokens, " tokens");
  return lengths;
}

/// Checks q, k and v. Without `key_lengths`, there must be a key for each query.
inline sequence_lengths checked_rows(const char* operation, const shape& q, const shape& k,
                                     const shape& v, const std::vector<i64>& lengths,
                                     const std::vector<i64>* key_lengths = nullptr) {
  const int rank = q.rank();
  const int alike = key_lengths != nullptr ? rank - 3 : rank - 2;
  require(rank >= 3 && k == v && k.rank() == rank && axes(k, 0, alike) == axes(q, 0, alike) &&
              k[-1] == q[-1] && k[-2] > 0 && q[-2] % k[-2] == 0,
          operation, ": the shapes ", q, ", ", k, " and ", v,
          " are not [..., tokens, heads, d] with the queries' heads a multiple of the keys'");
  const auto queries = checked_lengths(operation, "lengths", q, lengths);
  const bool same = key_lengths == nullptr || (key_lengths->empty() && k[-3] == q[-3]);
  const auto keys = same ? queries : checked_lengths(operation, "key_lengths", k, *key_lengths);
  require(keys.size() == queries.size(), operation, ": there are ", queries.size(),
          " rows of queries, but ", keys.size(), " of keys; give as many lengths as key_lengths");
  sequence_lengths rows(keys.size());
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = {queries[i], keys[i]};
  return rows;
}

/// `Options` is `attention_options`, whose header depends on this one.
template <class Options>
attention_rule checked_rule(const char* operation, const Options& options, i64 head_size) {
  require(options.window.value_or(1) >= 1, operation, ": the window is ",
          options.window.value_or(1), ", not at least 1; leave it out for none");
  require(std::isfinite(options.scale.value_or(1)), operation, ": the scale is ",
          options.scale.value_or(1), ", which is not finite");
  require(options.softcap >= 0 && std::isfinite(options.softcap), operation, ": the softcap is ",
          options.softcap, ", not a positive number, or 0 for none");
  return {.causal = options.causal,
          .window = options.window.value_or(0),
          .scale = options.scale.value_or(usual_scale(head_size)),
          .softcap = options.softcap};
}

/// The arrays are [tokens, heads, d], and only their first axis may have gaps.
class attention_pass {
 public:
  /// `data` has q, k, v and out. `engine` is optional.
  attention_pass(const attention_arrays& data, const sequence_lengths& rows, attention_rule rule,
                 attention_engine* engine) {
    if (data.q.elements() == 0) return;
    const profiler_range range("attention");
    const token_counts longest = longest_of(rows);
    if (const auto make_own = data.q.place().backend().own_attention) {
      own_ = make_own(data, rule, longest.queries);
      return;
    }
    if (rule.window >= larger(longest.queries, longest.keys)) rule.window = 0;  // it hides nothing
    if (engine != nullptr) fused_ = engine->prepare(data, rows, rule);
    if (fused_) return;
    if (data.q.place().tuning().attention.flash)
      own_ = std::make_shared<flash_attention>(data, rows, rule);
    else
      blocked_.emplace(data.q.place(), rows, rule);
  }

  /// Whether `backward` needs `out`.
  bool needs_result() const { return own_ || fused_; }

  void forward(const attention_arrays& data) {
    const profiler_range range("attention");
    if (own_) own_->forward(data);
    if (fused_) fused_->forward(data);
    if (blocked_) blocked_->forward(data);
  }

  void backward(const attention_arrays& data) const {
    const profiler_range range("attention");
    if (own_) return own_->backward(data);
    if (fused_) return fused_->backward(data);
    if (blocked_) return blocked_->backward(data);
    for (const array& unused : {data.dk, data.dv}) map_into(unused, formula::copy, 0.0F);
  }

 private:
  std::shared_ptr<attention_kernel> own_;
  std::optional<fused_attention> fused_;
  std::optional<blocked_attention> blocked_;
};

}  // namespace berth::detail
