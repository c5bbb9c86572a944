// The kernels of the vocabulary-parallel loss. Each shard summarizes its own logits, the summaries
// are all-gathered, and each shard then computes the loss and its own gradient.
#pragma once

#include <berth/detail/backend/kernels/epilogue.hpp>

namespace berth::detail {

/// `own` is a row pass over the shard's logits, whose targets index the whole vocabulary.
struct shard_rows {
  row_pass_kernel own;
  int first_class;

  BERTH_HOST_DEVICE grid extent() const {
    return {own.rows, larger<i64>(own.table.vocabulary, 1), 4};
  }
};

struct summarise_shard_kernel : shard_rows {
  BERTH_SHARED static constexpr const char* name = "summarise shard";
  static constexpr bool by_row = true;
  static constexpr int host_width = row_pass_kernel::host_width;
  static constexpr int max_threads = row_pass_kernel::max_threads;
  shard_summary* out;

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const int target = own.table.target_of(own.table.token_of(own.first_row + row));
    const i64 classes = own.table.vocabulary;
    shard_summary found;
    if (target != nothing || own.table.describes_all) {
      found = {team.reduce(own.summarize(team, row, 0), merge_summaries{})};
      found.argmax += first_class;
      if (own.table.entropy != nullptr) found.moment = own.moment_of(team, row, found.max);
      if (target >= first_class && target - first_class < classes)
        found.label_logit = own.label_logit(row, target - first_class);
    }
    if (target != nothing && own.table.smoothing != 0) {
      // The label's logit is not known yet, so subtract the maximum to avoid cancellation.
      float smoothing_sum = 0, weight = 0;
      for (i64 at = team.first(); at < classes; at += team.step()) {
        const auto weights = own.class_weights(team, at);
        smoothing_sum += smoothing_sum_of(own.final_logits(team, row, at), weights, found.max);
        weight += total(weights);
      }
      found.smoothing_sum = team.reduce(smoothing_sum, add_values{});
      found.weight = team.reduce(weight, add_values{});
    }
    if (team.leader()) out[row] = found;
  }
};

struct shard_gradient_kernel : shard_rows {
  BERTH_SHARED static constexpr const char* name = "shard gradient";
  static constexpr bool by_row = true;
  static constexpr int host_width = row_pass_kernel::host_width;
  static constexpr int max_threads = row_pass_kernel::max_threads;
  token_table table;
  const shard_summary* whole;

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const i64 token = table.token_of(own.first_row + row);
    const int target = table.target_of(token);
    const shard_summary all = whole[row];
    row_gradient slope;
    if (target != nothing)
      slope = table.conclude(token, table.terms_of(token, target), all.label_logit, all, false);
    own.write_gradient(team, row, target != nothing, larger(target - first_class, -1), all, slope);
  }
};

/// A team takes `span` rows, and each thread whole rows.
struct row_by_thread {
  static constexpr bool by_row = true;
  static constexpr i64 span = 128;
  i64 rows;

  BERTH_HOST_DEVICE grid extent() const { return {divide_up(rows, span), 8 * span}; }

  template <class Team, class F>
  BERTH_HOST_DEVICE void each_row(const Team& team, i64 item, F f) const {
    each_number(team, item * span, smaller(rows, (item + 1) * span), f);
  }
};

/// Gives every shard the label's logit as its offset.
struct share_offsets_kernel : row_by_thread {
  BERTH_SHARED static constexpr const char* name = "share offsets";
  epilogue_chunk chunk;
  token_table table;
  i64 first_row;
  const float* logits;  ///< [shards, rows], 0 from shards without the label; optional
  i64 shards;
  const shard_summary* whole;  ///< from an earlier pass, if `logits` is null

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item) const {
    each_row(team, item, [&](i64 row) {
      float logit = logits != nullptr ? 0 : whole[row].label_logit;
      for (i64 shard = 0; logits != nullptr && shard < shards; ++shard)
        logit += logits[shard * rows + row];
      chunk.label_logits[row] = logit;
      chunk.offsets[row] =
          table.target_of(table.token_of(first_row + row)) == nothing ? infinity : logit;
    });
  }
};

/// All that a shard tells the others about a row on the epilogue path.
struct epilogue_summary {
  float offset, sum, label_logit;
};

struct summarise_epilogue_kernel {
  BERTH_SHARED static constexpr const char* name = "summarise epilogue";
  static constexpr bool by_row = true;
  epilogue_chunk chunk;
  epilogue_summary* out;

  BERTH_HOST_DEVICE grid extent() const { return {chunk.rows, chunk.classes / epilogue_tile + 1}; }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const float sum = chunk.sum_of_row(team, row);
    if (team.leader())
      out[row] = {chunk.offsets[row], sum,
                  chunk.labels[row] != nothing ? chunk.label_logits[row] : 0};
  }
};

/// Merges the shards' summaries of each row, and computes its token's loss.
struct merge_shards_kernel : row_by_thread {
  BERTH_SHARED static constexpr const char* name = "merge shards";
  token_table table;
  i64 first_row;
  const void* parts;  ///< [shards, rows] of `shard_summary`, or of `epilogue_summary`
  i64 shards;
  bool epilogue;
  shard_summary* whole;

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 item) const {
    each_row(team, item, [&](i64 row) {
      const i64 token = table.token_of(first_row + row);
      const int target = table.target_of(token);
      const shard_summary all = whole[row] = merged(row);
      if (target != nothing || table.describes_all) {
        table.describe(token, all);
        if (table.entropy != nullptr) table.entropy[token] = entropy_of(all, all.moment);
      }
      if (target == nothing) return;
      const token_terms terms = table.terms_of(token, target);
      const float nll = nll_from(all.sum, all.max - all.label_logit);
      if (epilogue)
        table.conclude(token, terms, nll, all.label_logit + nll, 0, true);
      else
        table.conclude(token, terms, all.label_logit, all, true);
    });
  }

  BERTH_HOST_DEVICE shard_summary part_of(i64 shard, i64 row) const {
    if (!epilogue) return static_cast<const shard_summary*>(parts)[shard * rows + row];
    const epilogue_summary part = static_cast<const epilogue_summary*>(parts)[shard * rows + row];
    return {{part.offset, part.sum}, part.label_logit};
  }

  BERTH_HOST_DEVICE shard_summary merged(i64 row) const {
    row_summary all;
    float label = 0, moment = 0;
    for (i64 shard = 0; shard < shards; ++shard) {
      const shard_summary part = part_of(shard, row);
      all = merge_summaries{}(all, part);
      label += part.label_logit;
    }
    for (i64 shard = 0; shard < shards; ++shard) {
      const shard_summary part = part_of(shard, row);
      if (table.entropy != nullptr && part.sum != 0) {
        const float below = part.max - all.max;
        moment += fast_exponential(below) * (part.moment + below * part.sum);
      }
      if (part.weight != 0)
        all.smoothing_sum += part.weight * (part.max - (is_finite(label) ? label : 0));
    }
    return {all, label, 0, moment};
  }
};

}  // namespace berth::detail
