// The chunk loop of the fused losses, by the row pass or the GEMM epilogue.
#pragma once

#include <berth/loss/detail/divergence_pass.hpp>
#include <berth/loss/detail/workspace.hpp>

namespace berth::detail {

inline bool allows_epilogue(const loss_tokens& tokens, const array& hidden) {
  return hidden.type != dtype::f16 && !tokens.needs_logits();
}

/// Whether the fused loss takes the epilogue path on these operands.
BERTH_LAZY inline bool takes_epilogue(const loss_settings& settings, const loss_tokens& tokens,
                                      const array& hidden, const array& weight) {
  const bool possible = allows_epilogue(tokens, hidden);
  if (settings.path == loss_path::epilogue) {
    require(possible, settings.operation,
            ": the epilogue path takes neither f16, label_smoothing, softcap, bias, lse, argmax, "
            "accuracy nor entropy");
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

BERTH_LAZY inline fused_problem problem_of(const loss_tokens& tokens, const array& hidden,
                                           i64 classes, bool epilogue, const loss_gradients& to) {
  const array teacher = tokens.teacher() != nullptr ? *tokens.teacher()->hidden : array{};
  return {.rows = tokens.rows(),
          .depth = hidden.extents[1],
          .vocabulary = classes,
          .type = hidden.type,
          .epilogue = epilogue,
          .compacted = static_cast<bool>(tokens.selection()),
          .d_hidden = static_cast<bool>(to.input.data),
          .d_weight = static_cast<bool>(to.weight.data),
          .teacher_depth = teacher ? teacher.extents[-1] : 0,
          .teacher_size = teacher ? size_of(teacher.type) : 0};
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
    if (!plan_.inside_d_weight || !put_logits_in_d_weight())
      logits_ = allocate(*place_, hidden_.type, {rows, plan_.stride()});
    if (plan_.unfused_epilogue) products_ = allocate(*place_, dtype::f32, logits_.extents);
    if (problem_.compacted) gathered_ = hidden_rows(hidden_.type);
    if (const teacher_side* teacher = tokens.teacher()) {
      const array own = as_rows(*teacher->hidden);
      teacher_ = {own, as_rows(teacher->head.values()),
                  allocate(*place_, own.type, {rows, plan_.stride()}),
                  problem_.compacted ? rows_of(own.type, own.extents[1]) : array{}};
    }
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
    x_ = chunk_of(hidden_, gathered_);
  }

  const array& upstream() const { return to_.upstream; }

  // The row pass.

  array logits() const { return product_in(logits_, x_, weight_); }

  array teacher_logits() const {
    return product_in(teacher_.logits, chunk_of(teacher_.hidden, teacher_.gathered),
                      teacher_.weight);
  }

  bool differentiates() const { return to_.input.data || to_.weight.data || to_.bias.data; }

  /// Computes dX, dW and the bias's gradient from `z`, the gradient of the logits.
  BERTH_LAZY void backward_from(const array& z) const {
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
    if (to_.bias.data) add_column_sums(to_.bias, z);
    if (to_.weight.data) write_d_weight(z, x_);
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

  BERTH_LAZY void find_labels(const epilogue_chunk& chunk) const {
    launch(*place_,
           label_logits_kernel{
               .chunk = chunk, .table = tokens_->table(to_.upstream), .first_row = first_});
  }

  BERTH_LAZY void exponentiate(const epilogue_chunk& chunk) const {
    const i64 rows = x_.extents[0];
    for (i64 column = 0; column < problem_.vocabulary; column += plan_.columns) {
      const i64 columns = smaller(plan_.columns, problem_.vocabulary - column);
      if (products_) {
        multiply_into(sliced(top(products_, rows), 1, 0, columns), x_,
                      transposed(sliced(weight_, 0, column, columns)));
      }
      const auto fill = [&](bool only_to_redo) {
        const exp_gemm_kernel job{.chunk = chunk,
                                  .first_column = column,
                                  .columns = columns,
                                  .only_to_redo = only_to_redo};
        if (!products_) return launch(*place_, job);
        launch(*place_, exp_slab_kernel{.job = job, .products = products_.read_rows()});
      };
      fill(false);
      launch(*place_,
             overflow_guard_kernel{.chunk = chunk, .first_column = column, .columns = columns});
      fill(true);
      const array e = sliced(top(logits_, rows), 1, 0, columns);
      if (d_hidden_sums_)
        multiply_into(top(d_hidden_sums_, rows), e, sliced(weight_, 0, column, columns), 1,
                      column == 0 ? 0 : 1);
    }
  }

  /// `whole` is null unless the weight is a shard.
  BERTH_LAZY void finish(const epilogue_chunk& chunk, const shard_summary* whole) const {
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
    write_d_weight(e, top(spare_, rows));
  }

 private:
  static void clear(gradient_buffer& buffer) {
    if (buffer.data && !buffer.accumulate) map_into(buffer.data, formula::copy, 0.0F);
    buffer.accumulate = true;
  }

  static array top(const array& x, i64 rows) { return x ? sliced(x, 0, 0, rows) : x; }

  /// The last rows of dW will then overwrite the logits, so only their columns need a copy.
  BERTH_LAZY bool put_logits_in_d_weight() {
    const array& d_weight = to_.weight.data;
    const shape extents{plan_.rows, plan_.stride()};
    const i64 size = size_of(hidden_.type), bytes = static_cast<i64>(d_weight.bytes());
    if (to_.weight.accumulate || !d_weight.dense() || 2 * extents.elements() * size > bytes)
      return false;
    const i64 start = (bytes - extents.elements() * size) / 256 * 256;
    logits_ = d_weight;
    logits_.type = hidden_.type;
    logits_.offset = (d_weight.offset * size_of(d_weight.type) + start) / size;
    logits_.extents = extents;
    logits_.strides = dense_strides(extents);
    const i64 last = problem_.vocabulary - start / (bytes / problem_.vocabulary) / 64 * 64;
    last_logits_ =
        sliced(allocate(*place_, hidden_.type, {plan_.rows, round_up(last, 64)}), 1, 0, last);
    return true;
  }

  /// dW = z' x. It is the last use of `z`.
  BERTH_LAZY void write_d_weight(const array& z, const array& x) const {
    const array& d_weight = to_.weight.data;
    if (!last_logits_) return multiply_into(d_weight, transposed(z), x, 1, to_.weight.beta());
    const i64 last = last_logits_.extents[1], first = problem_.vocabulary - last;
    multiply_into(sliced(d_weight, 0, 0, first), transposed(sliced(z, 1, 0, first)), x);
    assign(last_logits_, sliced(z, 1, first, last));
    multiply_into(sliced(d_weight, 0, first, last), transposed(last_logits_), x);
  }

  array product_in(const array& buffer, const array& x, const array& weight) const {
    array z = sliced(top(buffer, x.extents[0]), 1, 0, problem_.vocabulary);
    if (problem_.vocabulary > 0) multiply_into(z, x, transposed(weight));
    return z;
  }

  array rows_of(dtype type, i64 depth) const {
    return sliced(allocate(*place_, type, {plan_.rows, round_up(depth, 8)}), 1, 0, depth);
  }

  array hidden_rows(dtype type) const { return rows_of(type, problem_.depth); }

  view selection_from(i64 first) const { return tokens_->selection().read() + first; }

  /// The current chunk's rows of `all`. Compacted ones are gathered into `buffer`.
  BERTH_LAZY array chunk_of(const array& all, const array& buffer) const {
    const i64 rows = smaller(plan_.rows, problem_.rows - first_);
    if (!problem_.compacted) return sliced(all, 0, first_, rows);
    launch(*place_, gather_rows_kernel{.from = all.read_rows(),
                                       .to = buffer.write_rows(),
                                       .index = selection_from(first_),
                                       .available = all.extents[0],
                                       .size = {rows, all.extents[1]}});
    return top(buffer, rows);
  }

  const loss_tokens* tokens_;
  device* place_;
  array hidden_, weight_;
  loss_gradients to_;
  fused_problem problem_;
  chunk_plan plan_;
  array logits_, gathered_, d_hidden_sums_, row_stats_;
  array products_;     ///< of the unfused epilogue
  array last_logits_;  ///< if the logits are inside dW
  array spare_;        ///< the epilogue's scaled hidden states, or the row pass's compacted dX
  struct {
    array hidden{}, weight{}, logits{}, gathered{};
  } teacher_;
  i64 first_ = 0;
  array x_;  ///< the current chunk's hidden states
};

BERTH_LAZY inline void run_fused_pass(const loss_settings& settings, const loss_tokens& tokens,
                                      const array& hidden, const array& weight,
                                      const loss_gradients& to) {
  device& place = hidden.place();
  fused_problem problem = problem_of(tokens, hidden, weight.extents[0],
                                     takes_epilogue(settings, tokens, hidden, weight), to);
  chunk_plan plan =
      plan_chunks(settings.operation, problem, place.tuning(), settings.workspace_bytes);
  if (settings.least_memory && settings.workspace_bytes == 0) {
    const bool may_choose = settings.path != loss_path::row_pass && allows_epilogue(tokens, hidden);
    plan = with_least_memory(plan, problem, place.tuning(), may_choose);
  }
  const bool epilogue = problem.epilogue;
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
      const bool differentiates = steps.differentiates();
      if (tokens.teacher() == nullptr)
        launch(place, tokens.pass(z, first, {differentiates ? z : array{}}, steps.upstream()));
      else
        launch(place, divergence_pass(tokens, z, steps.teacher_logits(), first, differentiates,
                                      steps.upstream()));
      steps.backward_from(z);
    }
  }
}

}  // namespace berth::detail
