// The sampler: greedy, temperature, top-k and top-p.
//
// It uses Gumbel-max in its exponential form: the token is the argmax of p[i] / e[i], with e[i] ~
// Exp(1). The noise depends only on the row's key, the step and i. So the order of summation does
// not matter, and rounding changes the token only in a near tie.
#pragma once

#include <berth/detail/backend/kernels/radix_histogram.hpp>
#include <berth/detail/math/random.hpp>

namespace berth::detail {

struct sample_kernel {
  BERTH_SHARED static constexpr const char* name = "sample";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  matrix_view logits;
  i64 rows, vocabulary;
  i64 sharing;  ///< this many adjacent rows share one row of logits
  const i64* keys;
  u64 step;
  float softcap;
  float sharpness;  ///< 1 / temperature, or 0 for greedy decoding
  i64 top_k;        ///< 0 for all
  float top_p;
  std::int32_t* tokens;
  float* log_probs;

  static constexpr float lowest = -0x1.fffffep127F;
  /// A weight of 1 in the histogram's fixed point. 2^24 of them still fit 63 bits.
  static constexpr float whole_weight = 0x1p38F;

  struct candidate {
    float score;
    i64 token;
  };

  struct better {
    BERTH_HOST_DEVICE candidate operator()(candidate a, candidate b) const {
      return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
    }
  };

  BERTH_HOST_DEVICE grid extent() const { return {rows, vocabulary, 4}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    radix_histogram<plain_add> histogram;  // a GPU's team shares one instead
    sample(team, row, histogram);
  }

  template <class Team, class Histogram>
  BERTH_HOST_DEVICE void sample(const Team& team, i64 row, Histogram& histogram) const {
    const view own = logits.row(row / sharing);
    const candidate best = argmax(team, own);
    i64 token = best.token;
    if (sharpness > 0 && is_finite(best.score)) {
      float least = lowest;
      if (top_k > 0) least = cutoff(team, own, least, best.score, 0, histogram);
      if (top_p < 1) least = cutoff(team, own, least, best.score, sharpness, histogram);
      token = gumbel_max(team, own, least, best, random_bits(static_cast<u64>(keys[row]), step));
    }
    const float sum = exp_sum(team, own, best.score);
    if (!team.leader()) return;
    tokens[row] = static_cast<std::int32_t>(token);
    log_probs[row] = capped(own.number(token)) - capped(best.score) - logf(sum);
  }

  BERTH_HOST_DEVICE float capped(float logit) const {
    return softcap == 0 ? logit : softcap * hyperbolic_tangent(logit / softcap);
  }

  /// exp(rate * (logit - top)), and 0 for a logit below `least` or at -inf.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> weights(const pack<float, Width>& values, float least,
                                               float top, float rate) const {
    auto softcapped = values;
    if (softcap != 0)
      softcapped = each([c = softcap](float v) { return c * hyperbolic_tangent(v / c); }, values);
    return each(
        [floor = larger(least, float{lowest}), peak = capped(top), rate](float v, float z) {
          return pick(v < floor, 0.0F, exponential((z - peak) * rate));
        },
        values, softcapped);
  }

  template <class Team>
  BERTH_HOST_DEVICE candidate argmax(const Team& team, view own) const {
    candidate best{-infinity, 0};
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      const auto values = team.load(own + at, vocabulary - at, -infinity);
      if (fold(values, larger_value{}) <= best.score) continue;
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane)
        best = better{}(best, {values[lane], at + lane});
    }
    return team.reduce(best, better{});
  }

  /// The softmax's denominator, without temperature, top-k or top-p.
  template <class Team>
  BERTH_HOST_DEVICE float exp_sum(const Team& team, view own, float top) const {
    float sum = 0;
    for (i64 at = team.first(); at < vocabulary; at += team.step())
      sum += total(weights(team.load(own + at, vocabulary - at, -infinity), -infinity, top, 1));
    return team.reduce(sum, add_values{});
  }

  /// Maps floats to unsigned integers in the same order.
  BERTH_HOST_DEVICE static u32 rank_of(float value) {
    const auto bits = same_bits<u32>(value);
    return bits ^ ((0 - (bits >> 31)) | 1U << 31);
  }
  BERTH_HOST_DEVICE static float value_at(u32 rank) {
    return same_bits<float>(rank >> 31 == 0 ? ~rank : rank ^ 1U << 31);
  }

  /// The cutoff logit for top-k (`rate` 0, so all weights are 1) or top-p. It is the highest logit,
  /// not below `least`, at which the cumulative weight from the top reaches `top_k`, or `top_p` of
  /// the total; or `least` if there is none. A radix select finds its bits in three passes.
  template <class Team, class Histogram>
  BERTH_HOST_DEVICE float cutoff(const Team& team, view own, float least, float top, float rate,
                                 Histogram& histogram) const {
    u32 found = 0;  // the digits so far, above `open` zeros
    u64 goal = 0;
    BERTH_NO_UNROLL
    for (int open = 32; open > 0;) {
      const u32 span = ~0U >> (32 - open);
      const int shift = larger(open - Histogram::digit_bits, 0);
      histogram.clear(team);
      for (i64 at = team.first(); at < vocabulary; at += team.step()) {
        const auto values = team.load(own + at, vocabulary - at, -infinity);
        const auto offsets = each([found](float v) { return rank_of(v) - found; }, values);
        if (fold(offsets, smaller_value{}) > span) continue;
        const auto shares = weights(values, least, top, rate);
        BERTH_UNROLL
        for (int lane = 0; lane < Team::width; ++lane) {
          if (offsets[lane] <= span && shares[lane] > 0)
            histogram.add(offsets[lane] >> shift,
                          static_cast<u64>(static_cast<i64>(shares[lane] * whole_weight)));
        }
      }
      histogram.close(team);
      if (open == 32) {
        const u64 all = histogram.total();
        goal = rate == 0 ? static_cast<u64>(top_k) * static_cast<u64>(whole_weight)
                         : larger<u64>(static_cast<u64>(top_p * static_cast<double>(all)), 1);
        if (goal > all) return least;
      }
      found += histogram.select(goal) << shift;
      open = shift;
    }
    return value_at(found);
  }

  template <class Team>
  BERTH_HOST_DEVICE i64 gumbel_max(const Team& team, view own, float least, candidate best,
                                   u64 stream) const {
    candidate first{0, best.token};  // its score is p / e
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      const auto values = team.load(own + at, vocabulary - at, -infinity);
      if (fold(values, larger_value{}) < least) continue;
      const auto rates = weights(values, least, best.score, sharpness);
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane) {
        // An unlikely token wins only with a tiny u, so u needs full precision near 0.
        const u64 bits = random_bits(stream, static_cast<u64>(at + lane));
        const float u = static_cast<float>(static_cast<i64>(bits >> 1 | 1)) * 0x1p-63F;
        // e >= u, so this test skips most logarithms.
        if (rates[lane] > first.score * u)
          first = better{}(first, {rates[lane] / -log1pf(-smaller(u, 0x1.fffffep-1F)), at + lane});
      }
    }
    return team.reduce(first, better{}).token;
  }
};

}  // namespace berth::detail
