// MoE router kernels: top-k gating and the load-balancing loss.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/scalar.hpp>

namespace berth::detail {

struct routing_sizes {
  i64 tokens, experts, active;
  bool renormalize;
};

/// Softmax and top-k of each token's router logits. The lower index wins a tie.
struct route_kernel {
  BERTH_SHARED static constexpr const char* name = "route";
  static constexpr bool by_row = true;
  routing_sizes size;
  matrix_view logits;
  float* probabilities;  ///< [tokens, experts]
  int* chosen;           ///< [tokens, active]
  float* weights;        ///< [tokens, active]

  struct candidate {
    float logit;
    int expert;

    BERTH_HOST_DEVICE bool beats(candidate other) const {
      return logit > other.logit || (logit == other.logit && expert < other.expert);
    }
  };

  BERTH_HOST_DEVICE grid extent() const { return {size.tokens, size.experts, size.active + 8}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 token) const {
    const view row = logits.row(token);
    const i64 first = token * size.active;
    candidate last{infinity, -1};
    float top = 0, of_chosen = 0, of_all = 0;
    for (i64 rank = 0; rank < size.active; ++rank) {
      candidate best{-infinity, static_cast<int>(size.experts)};
      each_number(team, 0, size.experts, [&](i64 expert) {
        // NaN ranks highest, so the chosen experts stay valid and their weights become NaN.
        const float logit = row.number(expert);
        const candidate own{logit == logit ? logit : float{infinity}, static_cast<int>(expert)};
        if (last.beats(own) && own.beats(best)) best = own;
      });
      last = team.reduce(best, [](candidate a, candidate b) { return a.beats(b) ? a : b; });
      if (rank == 0) top = last.logit;
      of_chosen += expf(last.logit - top);
      if (team.leader()) chosen[first + rank] = last.expert;
    }
    each_number(team, 0, size.experts,
                [&](i64 expert) { of_all += expf(row.number(expert) - top); });
    of_all = team.reduce(of_all, add_values{});
    each_number(team, 0, size.experts, [&](i64 expert) {
      probabilities[token * size.experts + expert] = expf(row.number(expert) - top) / of_all;
    });
    each_number(team, first, first + size.active, [&](i64 at) {
      weights[at] = expf(row.number(chosen[at]) - top) / (size.renormalize ? of_chosen : of_all);
    });
  }
};

/// The logits' gradient from that of the weights, or from that of the probabilities.
struct route_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "route backward";
  static constexpr bool by_row = true;
  routing_sizes size;
  const float* probabilities;
  const int* chosen;  ///< null if `upstream` is that of the probabilities
  const float* weights;
  const float* upstream;
  float* d_logits;

  BERTH_HOST_DEVICE grid extent() const { return {size.tokens, size.experts, size.active}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 token) const {
    const i64 row = token * size.experts;
    float mean = 0;
    if (chosen == nullptr) {
      each_number(team, row, row + size.experts,
                  [&](i64 at) { mean += probabilities[at] * upstream[at]; });
      mean = team.reduce(mean, add_values{});
      return each_number(team, row, row + size.experts,
                         [&](i64 at) { d_logits[at] = probabilities[at] * (upstream[at] - mean); });
    }
    const i64 first = token * size.active, end = first + size.active;
    for (i64 at = first; at < end; ++at) mean += weights[at] * upstream[at];
    each_number(team, 0, size.experts, [&](i64 expert) {
      float gradient = size.renormalize ? 0 : -probabilities[row + expert] * mean;
      for (i64 at = first; at < end; ++at) {
        if (chosen[at] == expert) gradient = weights[at] * (upstream[at] - mean);
      }
      d_logits[row + expert] = gradient;
    });
  }
};

/// Load-balancing statistics for each sequence and expert: the tokens that chose it, the sum of its
/// probabilities, and its term of the auxiliary loss times the sequence's length.
struct balance_kernel {
  BERTH_SHARED static constexpr const char* name = "balance";
  static constexpr bool by_row = true;
  enum : std::uint8_t { of_tokens, of_probability, of_loss, figures };
  routing_sizes size;
  i64 rows;
  const i64* starts;  ///< [rows + 1]
  const int* chosen;
  const float* probabilities;
  float* sums;    ///< [rows, figures, experts]
  float* slopes;  ///< optional: the gradient of the summed terms by each probability

  BERTH_HOST_DEVICE grid extent() const {
    return {rows * size.experts, divide_up(size.tokens, larger<i64>(rows, 1)), size.active};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item) const {
    const i64 row = item / size.experts, expert = item % size.experts;
    const i64 first = starts[row], end = starts[row + 1];
    float count = 0, sum = 0;
    each_number(team, first, end, [&](i64 token) {
      sum += probabilities[token * size.experts + expert];
      for (i64 rank = 0; rank < size.active; ++rank)
        count += chosen[token * size.active + rank] == expert ? 1.0F : 0.0F;
    });
    count = team.reduce(count, add_values{});
    sum = team.reduce(sum, add_values{});
    const float gradient =
        static_cast<float>(size.experts) * count / static_cast<float>(larger<i64>(end - first, 1));
    if (slopes != nullptr)
      each_number(team, first, end,
                  [&](i64 token) { slopes[token * size.experts + expert] = gradient; });
    if (!team.leader()) return;
    float* own = sums + row * figures * size.experts + expert;
    own[of_tokens * size.experts] = count;
    own[of_probability * size.experts] = sum;
    own[of_loss * size.experts] = gradient * sum;
  }
};

}  // namespace berth::detail
