// One forward and backward pass of attention, by the fastest path that takes it, and its nodes.
#pragma once

#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/detail/attention_engine.hpp>
#include <berth/nn/detail/flash_attention.hpp>
#include <berth/nn/detail/head_tiles.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <cmath>

namespace berth::detail {

/// The lengths of the sequences of `x`, which is [..., tokens, heads, d]: by default its leading
/// axes.
BERTH_LAZY inline std::vector<i64> checked_lengths(const char* operation, const char* what,
                                                   const shape& x, std::vector<i64> lengths) {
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
BERTH_LAZY inline sequence_lengths checked_sequences(
    const char* operation, const shape& q, const shape& k, const shape& v,
    const std::vector<i64>& lengths, const std::vector<i64>* key_lengths = nullptr) {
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
          " sequences of queries, but ", keys.size(),
          " of keys; give as many lengths as key_lengths");
  sequence_lengths sequences(keys.size());
  for (std::size_t i = 0; i < sequences.size(); ++i) sequences[i] = {queries[i], keys[i]};
  return sequences;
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
          .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(head_size))),
          .softcap = options.softcap};
}

/// The arrays are [tokens, heads, d], and only their first axis may have gaps.
class attention_pass {
 public:
  /// `data` has q, k, v, out and any lse. `engine` is optional.
  BERTH_LAZY attention_pass(const attention_arrays& data, const sequence_lengths& sequences,
                            attention_rule rule, attention_engine* engine) {
    if (data.q.elements() == 0) return;
    const profiler_range range("attention");
    if (data.bias) {
      path_ = std::make_shared<blocked_attention<>>(data.q.place(), sequences, rule);
      return;
    }
    const i64 tile = pass_context::current().tile_tokens, key_heads = data.k.extents[1];
    const i64 tiles = tile > 0 ? smaller(divide_up(data.q.extents[0], tile), key_heads) : 1;
    if (tiles == 1) {
      path_ = choose_path(data, sequences, rule, engine);
      return;
    }
    path_ = std::make_shared<head_tiles<>>(key_heads / tiles, [=](const attention_arrays& own) {
      return choose_path(own, sequences, rule, engine);
    });
  }

  bool needs_result() const { return path_ && path_->needs_result(); }

  void forward(const attention_arrays& data) const {
    const profiler_range range("attention");
    if (path_) path_->forward(data);
  }

  void backward(const attention_arrays& data) const {
    const profiler_range range("attention");
    if (path_) return path_->backward(data);
    for (const array& unused : {data.dk, data.dv}) map_into(unused, formula::copy, 0.0F);
  }

 private:
  BERTH_LAZY static std::shared_ptr<attention_kernel> choose_path(const attention_arrays& data,
                                                                  const sequence_lengths& sequences,
                                                                  attention_rule rule,
                                                                  attention_engine* engine) {
    const token_counts longest = longest_of(sequences);
    device& place = data.q.place();
    if (const auto make_own = place.backend().own_attention)
      return make_own(data, rule, longest.queries);
    if (rule.window >= larger(longest.queries, longest.keys)) rule.window = 0;  // it hides nothing
    if (engine != nullptr) {
      if (auto fused = engine->prepare(data, sequences, rule)) return fused;
    }
    if (place.tuning().attention.flash)
      return std::make_shared<flash_attention<>>(data, sequences, rule);
    return std::make_shared<blocked_attention<>>(place, sequences, rule);
  }

  std::shared_ptr<attention_kernel> path_;  ///< null without queries
};

/// Dense operands for [tokens, heads, d], with new arrays for the results.
BERTH_LAZY inline attention_arrays forward_arrays(const array& q, const array& k, const array& v,
                                                  bool lse) {
  return {.q = as_dense(q),
          .k = as_dense(k),
          .v = as_dense(v),
          .out = allocate_like(q),
          .lse = lse ? allocate(q.place(), dtype::f32, leading(q.extents)) : array{}};
}

/// A further result of the node that made `first`. Its own node runs just before that one, and
/// leaves its `gradient` there, so that one backward pass takes both.
BERTH_LAZY inline variable second_result(const char* name, const array& values,
                                         const variable& first, std::shared_ptr<array> gradient) {
  return record(name, values, {first.origin},
                [kept = std::move(gradient)](const array& own, gradient_sink& inputs) {
                  *kept = as_dense(own);
                  const gradient_buffer d_first = inputs.buffer(0);
                  if (!d_first.accumulate) map_into(d_first.data, formula::copy, 0.0F);
                });
}

/// q, k and v are [..., tokens, heads, d], and fit `sequences`. `engine`, `lse` and `bias` are
/// optional.
BERTH_LAZY inline variable attention_node(const char* name, const std::array<variable, 3>& given,
                                          const sequence_lengths& sequences,
                                          const attention_rule& rule, attention_engine* engine,
                                          variable* lse = nullptr, const variable& bias = {}) {
  const auto packed = [](const variable& x) {
    return reshape_variable(x, around(x.value.extents, x.value.rank() - 2));
  };
  const variable q = packed(given[0]), k = packed(given[1]), v = packed(given[2]);
  attention_arrays data = forward_arrays(q.value, k.value, v.value, lse != nullptr);
  if (bias)
    data.bias = expanded(bias.value, {sequences.size(), q.value.extents[1],
                                      given[0].value.extents[-3], given[1].value.extents[-3]});
  attention_pass pass(data, sequences, rule, engine);
  pass.forward(data);
  std::array<saved, 5> kept{q.value, k.value, v.value, pass.needs_result() ? data.out : array{},
                            data.bias};
  const auto d_lse = std::make_shared<array>();
  auto backward = [pass = std::move(pass), kept = std::move(kept), d_lse](const array& gradient,
                                                                          gradient_sink& inputs) {
    attention_arrays all{.q = as_dense(*kept[0]),
                         .k = as_dense(*kept[1]),
                         .v = as_dense(*kept[2]),
                         .out = *kept[3],
                         .d_lse = *d_lse,
                         .d_out = as_dense(gradient),
                         .dq = allocate_like(*kept[0]),
                         .dk = allocate_like(*kept[1]),
                         .dv = allocate_like(*kept[2]),
                         .bias = *kept[4]};
    if (inputs.wants(3)) all.d_bias = filled(all.q.place(), dtype::f32, all.bias.extents, 0.0F);
    pass.backward(all);
    if (all.d_bias) inputs.add(3, sum_to(all.d_bias, inputs.extents(3)));
    inputs.add(0, std::move(all.dq));
    inputs.add(1, std::move(all.dk));
    inputs.add(2, std::move(all.dv));
  };
  const variable out =
      record(name, data.out, {q.origin, k.origin, v.origin, bias.origin}, std::move(backward));
  if (lse != nullptr) {
    *lse = reshape_variable(second_result(name, data.lse, out, d_lse),
                            leading(given[0].value.extents));
  }
  return reshape_variable(out, given[0].value.extents);
}

}  // namespace berth::detail
