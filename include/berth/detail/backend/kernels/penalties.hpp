// The logits processors that come before the sampler: the repetition penalty and banned tokens.
//
// They read each sequence's tokens from a history on the device. Its rows are padded with -1 on the
// left, so that all sequences end in the same column.
#pragma once

#include <berth/detail/backend/kernels/sample.hpp>

namespace berth::detail {

struct token_history {
  std::int32_t* tokens;  ///< [rows, stride]
  i64 stride;
  i64 end;  ///< the columns that are filled

  BERTH_HOST_DEVICE std::int32_t* row(i64 index) const { return tokens + index * stride; }
};

/// Writes each sequence's scores: its logits, softcapped, penalized, and -inf where banned.
struct penalize_kernel {
  BERTH_SHARED static constexpr const char* name = "penalize";
  static constexpr bool by_row = true;
  static constexpr int max_threads = summary_threads;
  sample_kernel model;  ///< only for the logits
  token_history history;
  float penalty;
  i64 ngram;  ///< no-repeat n-gram size, or 0
  /// [bans, ban_width], padded with -1 on the left. A row's last token is banned after its other
  /// tokens.
  const std::int32_t* banned;
  i64 bans, ban_width;
  matrix_view scores;   ///< float32
  float* log_sum_exps;  ///< of the model's own logits

  BERTH_HOST_DEVICE grid extent() const { return model.extent(); }

  /// A score may be written by several threads in each of three stages, and within one they all
  /// write the same value. The two reductions are the barriers between the stages.
  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const view own = model.logits.row(row / model.sharing);
    const i64 vocabulary = model.vocabulary;
    const std::int32_t* past = history.row(row);
    float* out = scores.row(row).as<float>();
    for (i64 at = team.first(); at < vocabulary; at += team.step()) {
      auto values = team.load(own + at, vocabulary - at);
      if (model.softcap != 0)
        values =
            each([c = model.softcap](float v) { return c * hyperbolic_tangent(v / c); }, values);
      team.store(scores.row(row) + at, vocabulary - at, values);
    }
    const float top = model.argmax(team, own).score;

    each_number(team, 0, penalty == 1 ? 0 : history.end, [&](i64 at) {
      if (past[at] < 0) return;
      const float logit = model.capped(own.as<float>()[past[at]]);
      out[past[at]] = logit < 0 ? logit * penalty : logit / penalty;
    });
    const float sum = model.exp_sum(team, own, top);
    if (team.leader()) log_sum_exps[row] = model.capped(top) + logf(sum);

    each_number(team, 0, bans,
                [&](i64 ban) { ban_after(banned + ban * ban_width, ban_width, past, out); });
    each_number(team, 0, ngram == 0 ? 0 : history.end - ngram + 1, [&](i64 at) {
      if (past[at] >= 0) ban_after(past + at, ngram, past, out);
    });
  }

  /// Bans the last token of `run` if the sequence ends in the others.
  BERTH_HOST_DEVICE void ban_after(const std::int32_t* run, i64 length, const std::int32_t* past,
                                   float* out) const {
    BERTH_NO_UNROLL
    for (i64 back = 1; back < length && run[length - 1 - back] >= 0; ++back) {
      if (back > history.end || past[history.end - back] != run[length - 1 - back]) return;
    }
    out[run[length - 1]] = -infinity;
  }
};

/// Appends the sampled tokens to the history, and replaces their log-probabilities by the model's.
/// A value that is not finite is kept, as it signals that no token could be sampled.
struct record_tokens_kernel {
  BERTH_SHARED static constexpr const char* name = "record_tokens";
  static constexpr bool by_row = false;
  sample_kernel model;
  token_history history;
  const float* log_sum_exps;

  BERTH_HOST_DEVICE grid extent() const { return {model.rows, 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& /*team*/, i64 row, i64 /*column*/) const {
    const std::int32_t token = model.tokens[row];
    history.row(row)[history.end] = token;
    const float logit = model.logits.row(row / model.sharing).as<float>()[token];
    if (is_finite(model.log_probs[row]))
      model.log_probs[row] = model.capped(logit) - log_sum_exps[row];
  }
};

}  // namespace berth::detail
