// The divergence between a student's and a teacher's rows of logits, and its gradient.
#pragma once

#include <berth/detail/backend/kernels/row_pass.hpp>
#include <berth/detail/math/divergence.hpp>

namespace berth::detail {

/// A row's statistics, over one vocabulary shard or over all.
struct divergence_row {
  row_summary student{}, teacher{};
  row_summary hard{};  ///< of the student's logits without the temperature, for the cross-entropy
  float label_logit = 0, loss = 0, pull = 0;
};

/// A row is read three times: for the softmax, the divergence and the gradient. Vocabulary shards
/// launch these stages one by one, and all-gather the statistics in between.
enum class divergence_stage : std::uint8_t { all, summarize, measure, conclude };

struct divergence_kernel {
  BERTH_SHARED static constexpr const char* name = "divergence";
  static constexpr bool by_row = true;
  static constexpr int host_width = row_pass_kernel::host_width;
  static constexpr int max_threads = 256;
  row_pass_kernel student, teacher, hard;  ///< `student` has the gradient, which may be its logits
  float beta, hard_share;
  divergence_stage stage = divergence_stage::all;
  int first_class = 0;
  const divergence_row* given = nullptr;  ///< [shards, rows], from the stage before
  i64 shards = 0;
  divergence_row* out = nullptr;  ///< optional

  BERTH_HOST_DEVICE grid extent() const {
    return {student.rows, larger<i64>(student.table.vocabulary, 1), 12};
  }

  template <class Team>
  BERTH_HOST_DEVICE void operator()(const Team& team, i64 row) const {
    const token_table& table = student.table;
    const i64 token = table.token_of(student.first_row + row);
    const int target = table.target_of(token);
    const bool last = stage == divergence_stage::all || stage == divergence_stage::conclude;
    divergence_row found;
    if (target != nothing) {
      found = given == nullptr ? summarize(team, row, target - first_class) : merged(row);
      if (stage == divergence_stage::all || stage == divergence_stage::measure)
        measure(team, row, found);
    }
    if (out != nullptr && team.leader()) out[row] = found;
    if (!last) return;
    if (target == nothing) return student.write_gradient(team, row, false, 0, {}, {});
    const token_terms terms = table.terms_of(token, target);
    const float weight = terms.formula.label_weight;
    if (table.losses != nullptr && team.leader()) {
      const float nll =
          hard_share == 0 ? 0 : (found.hard.max - found.label_logit) + logf(found.hard.sum);
      table.losses[token] = weight * ((1 - hard_share) * found.loss + hard_share * nll);
    }
    if (student.gradient)
      write_gradient(team, row, target - first_class, found, weight * terms.upstream);
  }

 private:
  /// `column` is the label's, and need not lie in the row. Its logit is read before the first
  /// barrier, after which another thread may overwrite it.
  template <class Team>
  BERTH_HOST_DEVICE divergence_row summarize(const Team& team, i64 row, int column) const {
    divergence_row found;
    if (hard_share != 0) {
      if (column >= 0 && column < student.table.vocabulary)
        found.label_logit = hard.label_logit(row, column);
      found.hard = team.reduce(hard.summarize(team, row, 0), merge_summaries{});
    }
    found.student = team.reduce(student.summarize(team, row, 0), merge_summaries{});
    found.teacher = team.reduce(teacher.summarize(team, row, 0), merge_summaries{});
    return found;
  }

  /// After the stage `measure`, every shard has the merged summaries already.
  BERTH_HOST_DEVICE divergence_row merged(i64 row) const {
    divergence_row all = given[row];
    for (i64 shard = 1; shard < shards; ++shard) {
      const divergence_row& part = given[shard * student.rows + row];
      all.loss += part.loss;
      all.pull += part.pull;
      if (stage == divergence_stage::conclude) continue;
      all.student = merge_summaries{}(all.student, part.student);
      all.teacher = merge_summaries{}(all.teacher, part.teacher);
      all.hard = merge_summaries{}(all.hard, part.hard);
      all.label_logit += part.label_logit;
    }
    return all;
  }

  struct log_softmax {
    float max, log_sum;

    BERTH_HOST_DEVICE explicit log_softmax(const row_summary& row)
        : max(row.max), log_sum(logf(row.sum)) {}
    BERTH_HOST_DEVICE float operator()(float z) const { return (z - max) - log_sum; }
  };

  template <class Team>
  BERTH_HOST_DEVICE void measure(const Team& team, i64 row, divergence_row& found) const {
    const log_softmax s(found.student), t(found.teacher);
    float loss = 0, pull = 0;
    for (i64 at = team.first(); at < student.table.vocabulary; at += team.step()) {
      const auto terms = divergence_of(beta, each(s, student.final_logits(team, row, at)),
                                       each(t, teacher.final_logits(team, row, at)));
      loss += total(terms.loss);
      pull += total(terms.pull);
    }
    found.loss = team.reduce(loss, add_values{});
    found.pull = team.reduce(pull, add_values{});
  }

  template <class Team>
  BERTH_HOST_DEVICE void write_gradient(const Team& team, i64 row, int column,
                                        const divergence_row& found, float upstream) const {
    const log_softmax s(found.student), t(found.teacher);
    const float soft = upstream * (1 - hard_share), all_pull = found.pull;
    const row_gradient slope{.probability = upstream * hard_share, .label = upstream * hard_share};
    for (i64 at = team.first(); at < student.table.vocabulary; at += team.step()) {
      const auto z = student.final_logits(team, row, at);
      const auto terms =
          divergence_of(beta, each(s, z), each(t, teacher.final_logits(team, row, at)));
      auto g = each([soft, all_pull](float pull, float p) { return soft * (pull - p * all_pull); },
                    terms.pull, terms.student);
      if (!student.transform.identity()) g = student.transform.chain(g, z);
      if (hard_share != 0) {
        const auto plain = hard.final_logits(team, row, at);
        const auto own = softmax_gradient(plain, static_cast<int>(column - at), found.hard, slope);
        g = each(add_values{}, g, hard.transform.chain(own, plain));
      }
      team.store(student.gradient.row(row) + at, student.table.vocabulary - at, g);
    }
  }
};

}  // namespace berth::detail
