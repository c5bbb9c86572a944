// Cross-entropy of materialized logits: forward and backward.
#pragma once

#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/detail/given_logits.hpp>

namespace berth::detail {

BERTH_LAZY inline loss_tokens tokens_for_logits(const loss_settings& settings, const array& logits,
                                                const array& labels) {
  check_given_logits(settings, logits);
  return {settings, logits.extents, labels, logits.extents[-1], /*may_compact=*/false};
}

/// One pass over all `rows` of logits.
BERTH_LAZY inline void run_cross_entropy(const loss_tokens& tokens, const array& rows,
                                         const loss_gradients& to) {
  pass_over_logits(rows, to, [&](const gradient_buffer& gradient, const array& upstream) {
    launch(rows.place(), tokens.pass(rows, 0, gradient, upstream));
  });
}

BERTH_LAZY inline std::pair<array, array> logit_gradients(const loss_tokens& tokens,
                                                          const array& rows, bool with_bias,
                                                          const array& upstream) {
  const loss_gradients to = gradients_over(rows, with_bias, upstream);
  run_cross_entropy(tokens, rows, to);
  return {to.input.data, to.bias.data};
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
        if (inputs.wants(0)) add_scaled_gradient(inputs, 0, std::move(gradients.first), factor);
        add_scaled_gradient(inputs, 1, std::move(gradients.second), factor);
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
