// The row pass: cross-entropy and its gradient from materialized rows of logits.
#pragma once

#include <berth/detail/backend/kernels/labels.hpp>

namespace berth::detail {

struct token_terms {
  token_formula formula;
  float upstream;  ///< times the loss scale
};

/// Everything about a loss that is indexed by token. Pointers that are not wanted are null.
struct token_table {
  const int* targets = nullptr;
  const int* selection = nullptr;  ///< the token of each row, if rows are compacted
  const loss_totals* totals = nullptr;
  const float* class_weight = nullptr;
  const float* token_weight = nullptr;
  const float* upstream = nullptr;
  i64 upstream_stride = 0;
  const float* loss_scale = nullptr;
  float host_loss_scale = 1;
  float smoothing = 0, z_loss = 0;
  i64 vocabulary = 0;
  float* losses = nullptr;
  float* lse = nullptr;
  i64* argmax = nullptr;
  float* entropy = nullptr;
  bool describes_all = false;  ///< lse, argmax and entropy are wanted for ignored tokens too

  BERTH_HOST_DEVICE i64 token_of(i64 row) const {
    return selection != nullptr ? selection[row] : row;
  }
  BERTH_HOST_DEVICE int target_of(i64 token) const {
    return token == nothing ? nothing : targets[token];
  }

  /// Loads what a counted token's formula needs besides its logits.
  BERTH_HOST_DEVICE token_terms terms_of(i64 token, int target) const {
    const float scale = loss_scale != nullptr ? *loss_scale : host_loss_scale;
    return {{*totals, token_weight != nullptr ? token_weight[token] : 1,
             class_weight != nullptr ? class_weight[target] : 1, smoothing, z_loss, vocabulary},
            upstream != nullptr ? scale * upstream[token * upstream_stride] : scale};
  }

  /// Stores a counted token's loss if `writes`, and returns its gradient's coefficients.
  BERTH_HOST_DEVICE row_gradient conclude(i64 token, const token_terms& terms, float nll,
                                          float log_sum, float smoothing_sum, bool writes) const {
    if (writes && losses != nullptr)
      losses[token] = terms.formula.loss(nll, log_sum, smoothing_sum);
    return terms.formula.slope(terms.upstream, log_sum);
  }

  /// Like the above, from the summary of a whole row.
  BERTH_HOST_DEVICE row_gradient conclude(i64 token, const token_terms& terms, float label_logit,
                                          const row_summary& row, bool writes) const {
    const float log_sum = logf(row.sum);
    return conclude(token, terms, (row.max - label_logit) + log_sum, row.max + log_sum,
                    row.smoothing_sum, writes);
  }

  /// Stores the outputs that ignored tokens have too.
  BERTH_HOST_DEVICE void describe(i64 token, const row_summary& row) const {
    if (lse != nullptr) lse[token] = row.max + logf(row.sum);
    if (argmax != nullptr) argmax[token] = row.argmax;
  }
};

/// Reads each row twice: once for its summary, once for its gradient. It supports every option.
struct row_pass_kernel {
  BERTH_SHARED static constexpr const char* name = "row pass";
  static constexpr bool by_row = true;
  static constexpr int host_width = 256;
  static constexpr int max_threads = 512;
  token_table table;
  logit_transform transform;
  matrix_view logits;
  matrix_view gradient;  ///< optional; may be the logits
  bool accumulate;
  view bias;  ///< optional
  i64 first_row, rows;

  BERTH_HOST_DEVICE grid extent() const { return {rows, table.vocabulary, 4}; }

  BERTH_HOST_DEVICE float label_logit(i64 row, int target) const {
    if (target == nothing) return 0;
    return transform(
        pack<float, 1>{{logits.row(row).number(target) + (bias ? bias.number(target) : 0)}})[0];
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 token = table.token_of(first_row + row);
    const int target = table.target_of(token);
    row_summary summary;
    row_gradient slope;
    if (target != nothing || table.describes_all) {
      // The gradient may overwrite the logits in place, and the thread that owns the label's column
      // starts on that as soon as it leaves `reduce`. So every thread reads this logit before
      // `reduce`, whose barrier lets none through until all have arrived.
      const float label = label_logit(row, target);
      summary = team.reduce(summarize(team, row, label), merge_summaries{});
      if (team.leader()) table.describe(token, summary);
      if (table.entropy != nullptr) {
        const float moment = moment_of(team, row, summary.max);
        if (team.leader()) table.entropy[token] = entropy_of(summary, moment);
      }
      if (target != nothing)
        slope = table.conclude(token, table.terms_of(token, target), label, summary, team.leader());
    }
    write_gradient(team, row, target != nothing, target, summary, slope);
  }

  /// One more read of the row, so that the summary stays small for the calls that need no entropy.
  template <class Team>
  BERTH_HOST_DEVICE float moment_of(const Team& team, i64 row, float max) const {
    float moment = 0;
    for (i64 at = team.first(); at < table.vocabulary; at += team.step())
      moment += exponential_moment(final_logits(team, row, at), max);
    return team.reduce(moment, add_values{});
  }

  /// `column` is the label's, and need not lie in the row.
  template <class Team>
  BERTH_HOST_DEVICE void write_gradient(const Team& team, i64 row, bool counts, int column,
                                        const row_summary& summary,
                                        const row_gradient& slope) const {
    if (!gradient || (!counts && accumulate)) return;
    // Backwards, because the end of the row is still in cache.
    for (i64 at = team.first() + (table.vocabulary - 1) / team.step() * team.step(); at >= 0;
         at -= team.step()) {
      const i64 count = table.vocabulary - at;
      if (count <= 0) continue;
      const view out = gradient.row(row) + at;
      if (!counts) {
        team.store(out, count, pack<float, Team::width>{});
        continue;
      }
      const auto z = final_logits(team, row, at);
      auto g = softmax_gradient(z, static_cast<int>(column - at), summary, slope);
      if (table.smoothing != 0)
        g = each([&](float x, float w) { return x - slope.uniform * w; }, g,
                 class_weights(team, at));
      if (table.smoothing != 0 || !transform.identity()) g = transform.chain(g, z);
      if (accumulate) g = each(add_values{}, g, team.load(out, count));
      team.store(out, count, g);
    }
  }

  template <class Team>
  BERTH_HOST_DEVICE pack<float, Team::width> final_logits(const Team& team, i64 row, i64 at) const {
    auto z = team.load(logits.row(row) + at, table.vocabulary - at, -infinity);
    if (bias) z = each(add_values{}, z, team.load(bias + at, table.vocabulary - at));
    if (!transform.identity()) z = transform(z);
    return z;
  }

  /// 0 beyond the vocabulary.
  template <class Team>
  BERTH_HOST_DEVICE pack<float, Team::width> class_weights(const Team& team, i64 at) const {
    const auto count = static_cast<int>(table.vocabulary - at);
    if (table.class_weight != nullptr)
      return team.load({const_cast<float*>(table.class_weight + at), dtype::f32}, count);
    return generate<Team::width>([count](int lane) { return pick(lane < count, 1.0F, 0.0F); });
  }

  template <class Team>
  BERTH_HOST_DEVICE row_summary summarize(const Team& team, i64 row, float label) const {
    row_summary mine;
    for (i64 at = team.first(); at < table.vocabulary; at += team.step()) {
      const auto z = final_logits(team, row, at);
      const float top = fold(z, larger_value{});
      if (top > mine.max) {
        mine.sum *= fast_exponential(mine.max - top);
        mine.max = top;
        if (table.argmax != nullptr) {
          const auto lanes = generate<Team::width>(
              [&](int lane) { return pick(z[lane] == top, lane, Team::width); });
          mine.argmax = static_cast<int>(at) + fold(lanes, smaller_value{});
        }
      }
      mine.sum += exponential_sum(z, mine.max);
      if (table.smoothing != 0)
        mine.smoothing_sum += smoothing_sum_of(z, class_weights(team, at), label);
    }
    return mine;
  }
};

}  // namespace berth::detail
