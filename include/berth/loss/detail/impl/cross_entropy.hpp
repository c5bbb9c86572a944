// The cross-entropy of variables, and its gradient.
#pragma once

#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/detail/tokens.hpp>

namespace berth::detail {

inline loss_tokens tokens_for_logits(const loss_settings& settings, const array& logits,
                                     const array& labels) {
  require(logits.rank() >= 1, settings.operation,
          ": the logits are a scalar; their last axis is the vocabulary");
  require(settings.path != loss_path::epilogue, settings.operation,
          ": only the fused loss has the epilogue path");
  return {settings, logits.extents, labels, logits.extents[-1], /*may_compact=*/false};
}

/// One pass over all `rows` of logits.
inline void run_cross_entropy(const loss_tokens& tokens, const array& rows,
                              const loss_gradients& to) {
  const array upstream = as_dense(to.upstream, dtype::f32);
  // The bias needs this pass's gradient by itself.
  const bool apart = to.bias.data && (!to.input.data || to.input.accumulate);
  const gradient_buffer gradient = apart ? gradient_buffer{allocate_like(rows)} : to.input;
  tokens.pass(rows, 0, gradient, upstream);
  if (to.bias.data) add_column_sums(to.bias, gradient.data);
  if (apart && to.input.data) map_into(to.input.data, formula::add, to.input.data, gradient.data);
}

/// The gradients by the logits and the bias. The first overwrites `rows` if nothing else owns them.
inline std::pair<array, array> logit_gradients(const loss_tokens& tokens, array rows,
                                               bool with_bias, const array& upstream) {
  array by_logits = rows.exclusive() ? rows : allocate_like(rows);
  array by_bias = with_bias ? allocate(rows.place(), dtype::f32, {rows.extents[1]}) : array{};
  run_cross_entropy(tokens, rows, {.input = {by_logits}, .bias = {by_bias}, .upstream = upstream});
  return {std::move(by_logits), std::move(by_bias)};
}

BERTH_OUT_OF_LINE variable cross_entropy_variable(variable logits, const array& labels,
                                                  const loss_settings& settings) {
  loss_tokens tokens = tokens_for_logits(settings, logits.value, labels);
  array rows = as_rows(logits.value);
  logits.value = {};
  const bool with_bias = settings.bias.tracked();
  const bool differentiate = logits.tracked() || with_bias;
  const bool early = differentiate && !tokens.per_token() && may_round_early(settings, rows.type);

  std::pair<array, array> gradients;
  if (early)
    gradients = logit_gradients(tokens, std::exchange(rows, {}), with_bias, {});
  else
    run_cross_entropy(tokens, rows, {});
  array loss = tokens.finish(settings);
  if (!differentiate) return loss;
  return record(
      settings.operation, loss, {logits.origin, settings.bias.origin},
      [tokens = std::move(tokens), kept = saved(std::move(rows)), gradients = std::move(gradients),
       early, with_bias](const array& upstream, gradient_sink& inputs) mutable {
        if (!early) gradients = logit_gradients(tokens, kept.take(), with_bias, upstream);
        const array factor = early ? upstream : array{};
        if (inputs.wants(0)) pass_on(inputs, 0, std::move(gradients.first), factor);
        pass_on(inputs, 1, std::move(gradients.second), factor);
      });
}

BERTH_OUT_OF_LINE void cross_entropy_buffers(const array& logits, const array& labels,
                                             const array& loss, const loss_gradients& buffers,
                                             const loss_settings& settings) {
  const recording_scope off(false);
  require(!buffers.weight.data, settings.operation, ": only the fused loss has a d_weight");
  loss_tokens tokens = tokens_for_logits(settings, logits, labels);
  run_cross_entropy(tokens, as_rows(logits),
                    checked_buffers(settings, buffers, loss, logits.extents, {}));
  tokens.finish(settings, {loss, buffers.input.accumulate});
}

}  // namespace berth::detail
