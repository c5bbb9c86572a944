// Attention on random inputs, against its definition in double.
#pragma once

#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_pass.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/host.hpp>

#include <array>
#include <numeric>

#include "support/gradient.hpp"

namespace attention_tests {

using namespace berth;
using detail::array;
using detail::i64;
using testing::values_of;
using numbers = std::vector<double>;
using results = std::array<numbers, 5>;  ///< the gradients by q, k and v, the values, and any LSE

inline constexpr double no_keys = 1;  ///< stands for an LSE of -inf, so that errors are finite

struct problem {
  i64 heads, key_heads, size;
  std::vector<i64> lengths;
  std::vector<i64> key_lengths = lengths;
  bool causal = true;
  i64 window = 0;
  float scale = 1 / std::sqrt(static_cast<float>(size)), softcap = 0;
  bool lse = false;  ///< the log-sum-exp is a result too; its gradient is the second column of dy

  i64 tokens() const { return std::accumulate(lengths.begin(), lengths.end(), i64{0}); }
  i64 keys() const { return std::accumulate(key_lengths.begin(), key_lengths.end(), i64{0}); }

  detail::sequence_lengths sequences() const {
    detail::sequence_lengths all(lengths.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = {lengths[i], key_lengths[i]};
    return all;
  }
  detail::attention_rule rule() const { return {causal, window, scale, softcap}; }
};

/// One query, which stands at the key `position`, against its sequence's `keys`. `q` and the
/// results point at its head.
inline void attend_one(const problem& p, i64 position, i64 keys, const double* q, const double* k,
                       const double* v, const double* dy, const std::array<double*, 4>& out,
                       double* lse) {
  struct term {
    i64 key;
    double weight, pull, slope;
  };
  const i64 step = p.key_heads * p.size;
  std::vector<term> terms;
  double sum = 0;
  double expected = 0;
  for (i64 j = 0; j < keys; ++j) {
    if ((p.causal && j > position) || (p.window > 0 && std::abs(j - position) >= p.window))
      continue;
    double score = 0;
    double pull = 0;
    for (i64 i = 0; i < p.size; ++i) {
      score += p.scale * q[i] * k[j * step + i];
      pull += dy[i] * v[j * step + i];
    }
    const double squashed = p.softcap == 0 ? 0 : std::tanh(score / p.softcap);
    const double weight = std::exp(p.softcap == 0 ? score : p.softcap * squashed);
    terms.push_back({j, weight, pull, p.scale * (1 - squashed * squashed)});
    sum += weight;
    expected += weight * pull;
  }
  if (lse != nullptr) *lse = terms.empty() ? no_keys : std::log(sum);
  const auto [dq, dk, dv, y] = out;
  for (const term& each : terms) {
    const double share = each.weight / sum;
    const double slope = each.slope * share * (each.pull - expected / sum + (p.lse ? dy[1] : 0));
    for (i64 i = 0, at = each.key * step; i < p.size; ++i, ++at) {
      y[i] += share * v[at];
      dv[at] += share * dy[i];
      dq[i] += slope * k[at];
      dk[at] += slope * q[i];
    }
  }
}

/// The definition, for q, k, v and the upstream gradient.
inline results reference(const problem& p, const std::array<array, 4>& given) {
  const numbers q = values_of(given[0]), k = values_of(given[1]), v = values_of(given[2]),
                dy = values_of(given[3]);
  results out{numbers(q.size()), numbers(k.size()), numbers(k.size()), numbers(q.size()),
              numbers(p.lse ? static_cast<std::size_t>(p.tokens() * p.heads) : 0)};
  i64 first_query = 0;
  i64 first_key = 0;
  for (const auto [queries, keys] : p.sequences()) {
    for (i64 item = 0; item < queries * p.heads; ++item) {
      const i64 own = (first_query * p.heads + item) * p.size;
      const i64 at = (first_key * p.key_heads + item % p.heads / (p.heads / p.key_heads)) * p.size;
      attend_one(p, item / p.heads + keys - queries, keys, q.data() + own, k.data() + at,
                 v.data() + at, dy.data() + own,
                 {out[0].data() + own, out[1].data() + at, out[2].data() + at, out[3].data() + own},
                 p.lse ? out[4].data() + own / p.size : nullptr);
    }
    first_query += queries;
    first_key += keys;
  }
  return out;
}

/// Strided ones start at an odd element, with gaps between their heads.
inline std::array<array, 4> inputs(detail::device& place, dtype type, const problem& p,
                                   bool strided = false) {
  std::array<array, 4> all;
  for (std::size_t i = 0; i < 4; ++i) {
    const bool by_query = i % 3 == 0;
    const shape extents{by_query ? p.tokens() : p.keys(), by_query ? p.heads : p.key_heads,
                        p.size + (strided ? 3 : 0)};
    all[i] =
        sliced(random_array(place, type, extents, 40 + i, true, 0, 1), 2, strided ? 1 : 0, p.size);
  }
  return all;
}

inline results run(const problem& p, const std::array<array, 4>& given,
                   detail::attention_engine* engine) {
  std::array<detail::variable, 3> leaves;
  for (std::size_t i = 0; i < 3; ++i) leaves[i] = {given[i], make_leaf(given[i]).origin};
  detail::variable lse;
  const detail::variable y =
      attention_node("attention", leaves, p.sequences(), p.rule(), engine, p.lse ? &lse : nullptr);
  detail::pending_gradients pending;
  add_pending(pending, y.origin, given[3]);
  if (p.lse)
    add_pending(pending, lse.origin, reshaped(sliced(given[3], 2, 1, 1), lse.value.extents));
  propagate_pending(pending, nullptr);
  numbers sums = p.lse ? values_of(lse.value) : numbers{};
  std::ranges::replace(sums, -std::numeric_limits<double>::infinity(), no_keys);
  return {values_of(leaves[0].origin->gradient), values_of(leaves[1].origin->gradient),
          values_of(leaves[2].origin->gradient), values_of(y.value), sums};
}

inline void check(detail::device& place, dtype type, const problem& p,
                  detail::attention_engine* engine, bool strided = false) {
  INFO(detail::text(type, ", ", p.heads, " heads of ", p.size, ", ", p.tokens(), " tokens"));
  const auto given = inputs(place, type, p, strided);
  const results got = run(p, given, engine);
  const results want = reference(p, given);
  // Twice the type's unit roundoff, and for float what its sums and exponential add.
  const double limit = type == dtype::f32 ? 2e-6 : (type == dtype::f16 ? 0x1p-10 : 0x1p-7);
  for (std::size_t i = 0; i < (p.lse ? 5U : 4U); ++i) {
    CAPTURE(i);
    CHECK(testing::relative_error(got[i], want[i]) < limit);
  }
}

/// Each option, alone and with others, on packed sequences of several blocks.
inline std::vector<problem> problems_with_options() {
  const std::vector<i64> uneven{70, 3, 0, 31, 30};
  const std::vector<i64> longer{75, 140, 0, 31, 33};
  const auto on = [](std::vector<i64> lengths, std::vector<i64> key_lengths, bool causal,
                     i64 window = 0) {
    return problem{2, 1, 8, std::move(lengths), std::move(key_lengths), causal, window};
  };
  std::vector all{on(uneven, uneven, false),       on(uneven, uneven, true, 9),
                  on(uneven, longer, true),        on(uneven, longer, true, 20),
                  on(longer, uneven, false),       on({128, 128}, {256, 256}, true),
                  on({128}, {128}, false),         on({300, 9}, {300, 9}, true, 40),
                  on(uneven, longer, false, 11),   on(longer, uneven, true),
                  on({5, 0, 4}, {0, 6, 9}, false), on({280}, {20}, false, 3),
                  on(uneven, uneven, true),        on(longer, uneven, true, 17)};
  all[2].scale = 0.5F;
  all[12].softcap = 1.5F;
  all[13].softcap = 30;
  all[13].scale = -0.25F;
  return all;
}

}  // namespace attention_tests
