// The chunk loop of the fused linear cross-entropy, by the row pass or the GEMM epilogue.
#pragma once

#include <berth/loss/detail/tokens.hpp>
#include <berth/loss/detail/workspace.hpp>

namespace berth::detail {

/// Whether the fused loss takes the epilogue path on these operands.
inline bool takes_epilogue(const loss_settings& settings, const loss_tokens& tokens,
                           const array& hidden, const array& weight) {
  const bool possible = hidden.type != dtype::f16 && !tokens.needs_logits();
  if (settings.path == loss_path::epilogue) {
    require(possible, settings.operation,
            ": the epilogue path takes neither f16, label_smoothing, softcap, bias, lse, argmax "
            "nor accuracy");
    return true;
  }
  const auto ask = hidden.place().backend().takes_epilogue;
  if (settings.path == loss_path::row_pass || !possible || ask == nullptr) return false;
  const matrix_view x = hidden.read_rows(), w = weight.read_rows();
  hidden.place().check_operands(settings.operation);
  return ask(
      hidden.place(),
      {.hidden = x, .weight = w, .depth = hidden.extents[1], .scale = tokens.transform().scale});
}

inline fused_problem problem_of(const loss_tokens& tokens, const array& hidden, i64 classes,
                                bool epilogue, const loss_gradients& to) {
  return {.rows = tokens.rows(),
          .depth = hidden.extents[1],
          .vocabulary = classes,
          .type = hidden.type,
          .epilogue = epilogue,
          .compacted = static_cast<bool>(tokens.selection()),
          .d_hidden = static_cast<bool>(to.input.data),
          .d_weight = static_cast<bool>(to.weight.data)};
}

/// The stages of one chunk. An unsharded head runs them back to back; with vocabulary parallelism,
/// the shards exchange statistics in between.
class fused_chunks {
 public:
  /// `hidden` and `to.input` are [tokens, depth]. They and `weight` have dense rows. All scratch is
  /// allocated here, so that running out of memory leaves the caller's buffers unchanged.
  fused_chunks(const loss_tokens& tokens, array hidden, array weight, loss_gradients to,
               bool epilogue, chunk_plan plan)
      : tokens_(&tokens),
        place_(&hidden.place()),
        hidden_(std::move(hidden)),
        weight_(std::move(weight)),
        to_(std::move(to)),
        problem_(problem_of(tokens, hidden_, weight_.extents[0], epilogue, to_)),
        plan_(plan) {
    to_.upstream = as_dense(to_.upstream, dtype::f32);
    const i64 rows = plan_.rows;
    logits_ = allocate(*place_, hidden_.type, {rows, plan_.stride()});
    if (problem_.compacted) gathered_ = hidden_rows(hidden_.type);
    if (problem_.epilogue ? problem_.d_weight : problem_.compacted && problem_.d_hidden)
      spare_ = hidden_rows(hidden_.type);
    if (problem_.epilogue) {
      if (problem_.d_hidden) d_hidden_sums_ = hidden_rows(dtype::f32);
      row_stats_ =
          allocate(*place_, dtype::f32, {rows * epilogue_lines(problem_, plan_.columns).count});
    }
  }

  /// Zeroes the gradients that no chunk overwrites.
  void begin() {
    if (problem_.compacted || problem_.vocabulary == 0) clear(to_.input);
    if (problem_.rows == 0) {
      clear(to_.weight);
      clear(to_.bias);
    }
  }

  /// Makes the chunk that starts at this row the current one.
  void select(i64 first) {
    if (first > 0) to_.weight.accumulate = to_.bias.accumulate = true;
    first_ = first;
    x_ = chunk_of_hidden(first, smaller(plan_.rows, problem_.rows - first));
  }

  const array& upstream() const { return to_.upstream; }

  // The row pass.

  array logits() const {
    array z = sliced(top(logits_, x_.extents[0]), 1, 0, problem_.vocabulary);
    if (problem_.vocabulary > 0) multiply_into(z, x_, transposed(weight_));
    return z;
  }

  bool differentiates() const { return to_.input.data || to_.weight.data || to_.bias.data; }

  /// Computes dX, dW and the bias's gradient from `z`, the gradient of the logits.
  void backward_from(const array& z) const {
    const i64 rows = x_.extents[0];
    if (to_.input.data && problem_.compacted) {
      multiply_into(top(spare_, rows), z, weight_);
      launch(*place_, scatter_add_rows_kernel{.from = spare_.read_rows(),
                                              .to = to_.input.data.write_rows(),
                                              .index = selection_from(first_),
                                              .available = hidden_.extents[0],
                                              .rows = rows,
                                              .columns = problem_.depth,
                                              .teams = 0});
    } else if (to_.input.data) {
      multiply_into(sliced(to_.input.data, 0, first_, rows), z, weight_, 1, to_.input.beta());
    }
    if (to_.weight.data) multiply_into(to_.weight.data, transposed(z), x_, 1, to_.weight.beta());
    if (to_.bias.data) add_column_sums(to_.bias, z);
  }

  // The epilogue path.

  epilogue_chunk lay_out(i64 first_class) const {
    const i64 rows = x_.extents[0];
    const view numbers = row_stats_.write();
    const epilogue_lines lines(problem_, plan_.columns);
    const auto line = [&](i64 index) { return numbers + index * rows; };
    return {.hidden = x_.read_rows(),
            .weight = weight_.read_rows(),
            .rows = rows,
            .depth = problem_.depth,
            .scale = tokens_->transform().scale,
            .labels = line(epilogue_lines::labels).as<int>(),
            .label_logits = line(epilogue_lines::label_logits).as<float>(),
            .offsets = line(epilogue_lines::offsets).as<float>(),
            .sums = line(epilogue_lines::sums).as<float>(),
            .peaks = line(lines.peaks).as<float>(),
            .e = logits_.write_rows(),
            .product = d_hidden_sums_.write_rows(),
            .redo = line(epilogue_lines::redo).as<int>(),
            .first_class = first_class,
            .classes = problem_.vocabulary};
  }

  /// The labels' logits, which `find_labels` has written to the scratch.
  array label_logits() const {
    return sliced(row_stats_, 0, epilogue_lines::label_logits * x_.extents[0], x_.extents[0]);
  }

  void find_labels(const epilogue_chunk& chunk) const {
    launch(*place_,
           label_logits_kernel{
               .chunk = chunk, .table = tokens_->table(to_.upstream), .first_row = first_});
  }

  void exponentiate(const epilogue_chunk& chunk) const {
    const i64 rows = x_.extents[0];
    for (i64 column = 0; column < problem_.vocabulary; column += plan_.columns) {
      const i64 columns = smaller(plan_.columns, problem_.vocabulary - column);
      launch(
          *place_,
          exp_gemm_kernel{
              .chunk = chunk, .first_column = column, .columns = columns, .only_to_redo = false});
      launch(*place_,
             overflow_guard_kernel{.chunk = chunk, .first_column = column, .columns = columns});
      launch(*place_,
             exp_gemm_kernel{
                 .chunk = chunk, .first_column = column, .columns = columns, .only_to_redo = true});
      const array e = sliced(top(logits_, rows), 1, 0, columns);
      if (d_hidden_sums_)
        multiply_into(top(d_hidden_sums_, rows), e, sliced(weight_, 0, column, columns), 1,
                      column == 0 ? 0 : 1);
    }
  }

  /// `whole` is null unless the weight is a shard.
  void finish(const epilogue_chunk& chunk, const shard_summary* whole) const {
    const i64 rows = x_.extents[0];
    launch(*place_, finish_epilogue_kernel{.chunk = chunk,
                                           .table = tokens_->table(to_.upstream),
                                           .first_row = first_,
                                           .d_hidden = to_.input.data.write_rows(),
                                           .accumulate = to_.input.accumulate,
                                           .scaled_hidden = spare_.write_rows(),
                                           .whole = whole});
    if (!to_.weight.data) return;
    const array e = sliced(top(logits_, rows), 1, 0, problem_.vocabulary);
    multiply_into(to_.weight.data, transposed(e), top(spare_, rows), 1, to_.weight.beta());
  }

 private:
  static void clear(gradient_buffer& buffer) {
    if (buffer.data && !buffer.accumulate) map_into(buffer.data, formula::copy, 0.0F);
    buffer.accumulate = true;
  }

  static array top(const array& x, i64 rows) { return x ? sliced(x, 0, 0, rows) : x; }

  array hidden_rows(dtype type) const {
    return sliced(allocate(*place_, type, {plan_.rows, round_up(problem_.depth, 8)}), 1, 0,
                  problem_.depth);
  }

  view selection_from(i64 first) const { return tokens_->selection().read() + first; }

  array chunk_of_hidden(i64 first, i64 rows) const {
    if (!problem_.compacted) return sliced(hidden_, 0, first, rows);
    launch(*place_, gather_rows_kernel{.from = hidden_.read_rows(),
                                       .to = gathered_.write_rows(),
                                       .index = selection_from(first),
                                       .available = hidden_.extents[0],
                                       .size = {rows, problem_.depth}});
    return top(gathered_, rows);
  }

  const loss_tokens* tokens_;
  device* place_;
  array hidden_, weight_;
  loss_gradients to_;
  fused_problem problem_;
  chunk_plan plan_;
  array logits_, gathered_, d_hidden_sums_, row_stats_;
  array spare_;  ///< the epilogue's scaled hidden states, or the row pass's compacted dX
  i64 first_ = 0;
  array x_;  ///< the current chunk's hidden states
};

inline void run_fused_pass(const loss_settings& settings, const loss_tokens& tokens,
                           const array& hidden, const array& weight, const loss_gradients& to) {
  device& place = hidden.place();
  const bool epilogue = takes_epilogue(settings, tokens, hidden, weight);
  const chunk_plan plan =
      plan_chunks(settings.operation, problem_of(tokens, hidden, weight.extents[0], epilogue, to),
                  place.tuning(), settings.workspace_bytes);
  const profiler_range range("loss");
  fused_chunks steps(tokens, hidden, weight, to, epilogue, plan);
  steps.begin();
  for (i64 first = 0; first < tokens.rows(); first += plan.rows) {
    steps.select(first);
    if (epilogue) {
      const epilogue_chunk chunk = steps.lay_out(0);
      steps.find_labels(chunk);
      steps.exponentiate(chunk);
      steps.finish(chunk, nullptr);
    } else {
      const array z = steps.logits();
      launch(place,
             tokens.pass(z, first, {steps.differentiates() ? z : array{}}, steps.upstream()));
      steps.backward_from(z);
    }
  }
}

}  // namespace berth::detail
