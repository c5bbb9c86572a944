// Choosing a token from each row of logits.
//
// A draw is a race: token i arrives after an exponentially distributed time with the rate of its
// probability, and the first one wins. That time depends only on the row's key and on i. So no
// order of summing matters, and rounding changes the winner only where two arrive almost together.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/random.hpp>

namespace berth::detail {

struct sample_kernel {
  BERTH_SHARED static constexpr const char* name = "sample";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  matrix_view logits;
  i64 rows, vocabulary;
  i64 sharing;  ///< so many adjacent rows have one row of logits
  const i64* keys;
  u64 step;
  float softcap;
  float sharpness;  ///< 1 / temperature, or 0 for the likeliest token
  i64 top_k;        ///< 0 for all
  float top_p;
  std::int32_t* tokens;
  float* log_probs;

  static constexpr float lowest = -0x1.fffffep127F;

  struct candidate {
    float merit;
    i64 token;
  };

  struct better {
    BERTH_HOST_DEVICE candidate operator()(candidate a, candidate b) const {
      return b.merit > a.merit || (b.merit == a.merit && b.token < a.token) ? b : a;
    }
  };

  BERTH_HOST_DEVICE grid extent() const { return {rows, vocabulary, 4}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const view own = logits.row(row / sharing);
    const candidate best = likeliest(team, own);
    i64 token = best.token;
    if (sharpness > 0 && is_finite(best.merit)) {
      float least = lowest;
      if (top_k > 0) least = cut(team, own, least, best.merit, 0, static_cast<float>(top_k));
      if (top_p < 1) {
        const float wanted = top_p * mass(team, own, least, best.merit, sharpness);
        least = cut(team, own, least, best.merit, sharpness, wanted);
      }
      token = race(team, own, least, best, random_bits(static_cast<u64>(keys[row]), step));
    }
    const float sum = mass(team, own, -infinity, best.merit, 1);
    if (!team.leader()) return;
    tokens[row] = static_cast<std::int32_t>(token);
    log_probs[row] = capped(own.number(token)) - capped(best.merit) - logf(sum);
  }

  BERTH_HOST_DEVICE float capped(float logit) const {
    return softcap == 0 ? logit : softcap * hyperbolic_tangent(logit / softcap);
  }

  /// exp(rate * (logit - top)), and 0 for a logit below `least` or at -inf.
  template <int Width>
  BERTH_HOST_DEVICE pack<float, Width> weights(const pack<float, Width>& values, float least,
                                               float top, float rate) const {
    auto bent = values;
    if (softcap != 0)
      bent = each([c = softcap](float v) { return c * hyperbolic_tangent(v / c); }, values);
    return each(
        [floor = larger(least, float{lowest}), peak = capped(top), rate](float v, float z) {
          return pick(v < floor, 0.0F, exponential((z - peak) * rate));
        },
        values, bent);
  }

  template <class Team>
  BERTH_HOST_DEVICE candidate likeliest(const Team& team, view own) const {
    candidate best{-infinity, 0};
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      const auto values = team.load(own + at, vocabulary - at, -infinity);
      if (fold(values, larger_value{}) <= best.merit) continue;
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane)
        best = better{}(best, {values[lane], at + lane});
    }
    return team.reduce(best, better{});
  }

  /// The sum of the `weights`. At a rate of 0 it counts.
  template <class Team>
  BERTH_HOST_DEVICE float mass(const Team& team, view own, float least, float top,
                               float rate) const {
    float sum = 0;
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      const auto values = team.load(own + at, vocabulary - at, -infinity);
      if (fold(values, larger_value{}) < least) continue;
      sum += total(weights(values, least, top, rate));
    }
    return team.reduce(sum, add_values{});
  }

  /// The highest logit from `least` on at which the `mass` reaches `wanted`. It halves the range of
  /// the floats' bits, which needs no sorting and no memory.
  template <class Team>
  BERTH_HOST_DEVICE float cut(const Team& team, view own, float least, float top, float rate,
                              float wanted) const {
    constexpr u32 sign = 1U << 31;
    const auto rank_of = [](float v) {
      const auto bits = same_bits<u32>(v);
      return bits < sign ? bits | sign : ~bits;
    };
    const auto value_at = [](u32 rank) {
      return same_bits<float>(rank < sign ? ~rank : rank ^ sign);
    };
    u32 low = rank_of(least);
    for (u32 high = rank_of(top); low < high;) {
      const u32 middle = high - (high - low) / 2;
      if (mass(team, own, value_at(middle), top, rate) >= wanted)
        low = middle;
      else
        high = middle - 1;
    }
    return value_at(low);
  }

  template <class Team>
  BERTH_HOST_DEVICE i64 race(const Team& team, view own, float least, candidate best,
                             u64 stream) const {
    candidate first{0, best.token};  // its merit is 1 / its time
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      const auto values = team.load(own + at, vocabulary - at, -infinity);
      if (fold(values, larger_value{}) < least) continue;
      const auto rates = weights(values, least, best.merit, sharpness);
      BERTH_UNROLL
      for (int lane = 0; lane < Team::width; ++lane) {
        // An unlikely token wins only with a tiny u, so u keeps all its small digits.
        const u64 bits = random_bits(stream, static_cast<u64>(at + lane));
        const float u = static_cast<float>(static_cast<i64>(bits >> 1 | 1)) * 0x1p-63F;
        // The time is at least u / rate, which spares most logarithms.
        if (rates[lane] > first.merit * u)
          first = better{}(first, {rates[lane] / -log1pf(-smaller(u, 0x1.fffffep-1F)), at + lane});
      }
    }
    return team.reduce(first, better{}).token;
  }
};

}  // namespace berth::detail
