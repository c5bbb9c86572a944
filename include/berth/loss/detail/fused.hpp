// One pass of the fused loss over all its rows, chunk by chunk, on either path.
#pragma once

#include <berth/loss/detail/tokens.hpp>
#include <berth/loss/detail/workspace.hpp>

namespace berth::detail {

class fused_pass {
 public:
  /// `hidden` and `to.input` are [tokens, depth], with dense rows, as is `weight`.
  fused_pass(const loss_settings& settings, const loss_tokens& tokens, array hidden, array weight,
             loss_gradients to)
      : tokens_(&tokens),
        place_(&hidden.place()),
        hidden_(std::move(hidden)),
        weight_(std::move(weight)),
        to_(std::move(to)) {
    to_.upstream = as_dense(to_.upstream, dtype::f32);
    problem_ = {.rows = tokens.rows(),
                .depth = hidden_.extents[1],
                .vocabulary = weight_.extents[0],
                .type = hidden_.type,
                .epilogue = takes_epilogue(settings),
                .compacted = static_cast<bool>(tokens.selection()),
                .d_hidden = static_cast<bool>(to_.input.data),
                .d_weight = static_cast<bool>(to_.weight.data)};
    plan_ = plan_chunks(settings.operation, problem_, place_->tuning(), settings.workspace_bytes);
  }

  void run() {
    const profiler_range range("loss");
    // All scratch comes first, so that running out of memory leaves the caller's buffers as they
    // were.
    const i64 rows = plan_.rows;
    logits_ = allocate(*place_, hidden_.type, {rows, plan_.stride()});
    if (problem_.compacted) gathered_ = hidden_rows(hidden_.type);
    if (problem_.epilogue ? problem_.d_weight : problem_.compacted && problem_.d_hidden)
      spare_ = hidden_rows(hidden_.type);
    if (problem_.epilogue) {
      if (problem_.d_hidden) product_ = hidden_rows(dtype::f32);
      numbers_ =
          allocate(*place_, dtype::f32, {rows * epilogue_lines(problem_, plan_.columns).count});
    }
    if (problem_.compacted) clear(to_.input);
    if (problem_.rows == 0) {
      clear(to_.weight);
      clear(to_.bias);
    }
    for (i64 first = 0; first < problem_.rows; first += rows) {
      const array x = chunk_of_hidden(first, smaller(rows, problem_.rows - first));
      if (problem_.epilogue)
        epilogue(x, first);
      else
        row_pass(x, first);
      to_.weight.accumulate = to_.bias.accumulate = true;
    }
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

  bool takes_epilogue(const loss_settings& settings) const {
    const bool possible = hidden_.type != dtype::f16 && !tokens_->needs_logits();
    if (settings.path == loss_path::epilogue) {
      require(possible, settings.operation,
              ": the epilogue path takes neither f16, label_smoothing, softcap, bias, lse, argmax "
              "nor accuracy");
      return true;
    }
    const auto ask = place_->backend().takes_epilogue;
    if (settings.path == loss_path::row_pass || !possible || ask == nullptr) return false;
    return ask(*place_, {.hidden = hidden_.read_rows(),
                         .weight = weight_.read_rows(),
                         .depth = hidden_.extents[1],
                         .scale = tokens_->transform().scale});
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

  void row_pass(const array& x, i64 first) const {
    const i64 rows = x.extents[0];
    const array z = sliced(top(logits_, rows), 1, 0, problem_.vocabulary);
    multiply_into(z, x, transposed(weight_));
    tokens_->pass(z, first, {to_.input.data || to_.weight.data || to_.bias.data ? z : array{}},
                  to_.upstream);
    if (to_.input.data && problem_.compacted) {
      multiply_into(top(spare_, rows), z, weight_);
      launch(*place_, scatter_add_rows_kernel{.from = spare_.read_rows(),
                                              .to = to_.input.data.write_rows(),
                                              .index = selection_from(first),
                                              .available = hidden_.extents[0],
                                              .rows = rows,
                                              .columns = problem_.depth,
                                              .teams = 0});
    } else if (to_.input.data) {
      multiply_into(sliced(to_.input.data, 0, first, rows), z, weight_, 1, to_.input.beta());
    }
    if (to_.weight.data) multiply_into(to_.weight.data, transposed(z), x, 1, to_.weight.beta());
    if (to_.bias.data) add_column_sums(to_.bias, z);
  }

  void epilogue(const array& x, i64 first) const {
    const i64 rows = x.extents[0];
    const token_table table = tokens_->table(to_.upstream);
    const view numbers = numbers_.write();
    const epilogue_lines lines(problem_, plan_.columns);
    const auto line = [&](i64 index) { return numbers + index * rows; };
    const epilogue_chunk chunk{.hidden = x.read_rows(),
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
                               .product = product_.write_rows(),
                               .redo = line(epilogue_lines::redo).as<int>()};
    launch(*place_, label_logits_kernel{.chunk = chunk, .table = table, .first_row = first});
    array e;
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
      e = sliced(top(logits_, rows), 1, 0, columns);
      if (product_)
        multiply_into(top(product_, rows), e, sliced(weight_, 0, column, columns), 1,
                      column == 0 ? 0 : 1);
    }
    launch(*place_, finish_epilogue_kernel{.chunk = chunk,
                                           .table = table,
                                           .first_row = first,
                                           .d_hidden = to_.input.data.write_rows(),
                                           .accumulate = to_.input.accumulate,
                                           .scaled_hidden = spare_.write_rows()});
    if (to_.weight.data)
      multiply_into(to_.weight.data, transposed(e), top(spare_, rows), 1, to_.weight.beta());
  }

  const loss_tokens* tokens_;
  device* place_;
  array hidden_, weight_;
  loss_gradients to_;
  fused_problem problem_;
  chunk_plan plan_;
  array logits_, gathered_, product_, numbers_;
  array spare_;  ///< the epilogue's scaled hidden states, or the row pass's compacted dX
};

}  // namespace berth::detail
