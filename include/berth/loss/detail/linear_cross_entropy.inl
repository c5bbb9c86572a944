// The fused loss with an unsharded head.
#pragma once

#include <berth/loss/detail/fused.hpp>
#include <berth/loss/detail/fused_nodes.hpp>
#include <berth/loss/linear_cross_entropy.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE head_source::head_source(const variable& plain)
    : extents(plain.value.extents),
      origin(plain.origin),
      values([kept = saved(plain.value)] { return *kept; }) {}

BERTH_LAZY inline loss_tokens tokens_for_head(const loss_settings& settings, const array& hidden,
                                              const shape& head, const array& labels) {
  check_head(settings, hidden, head);
  return {settings, hidden.extents, labels, head[0], /*may_compact=*/true};
}

BERTH_OUT_OF_LINE variable fused_loss(const variable& hidden, const head_source& head,
                                      const array& labels, const loss_settings& settings) {
  loss_tokens tokens = tokens_for_head(settings, hidden.value, head.extents, labels);
  const array rows = as_rows(hidden.value);
  if (differentiates_early(hidden, head, settings)) {
    const array weight = as_rows(head.values());
    early_gradients early(hidden, rows, head, settings);
    run_fused_pass(settings, tokens, rows, weight, early.buffers());
    return std::move(early).node_of(settings.operation, tokens.finish(settings));
  }
  run_fused_pass(settings, tokens, rows, as_rows(head.values()), {});
  const array loss = tokens.finish(settings);
  return recomputing_node(
      hidden, rows, head, settings, loss,
      [tokens, settings](const array& x, const array& weight, const loss_gradients& to) {
        run_fused_pass(settings, tokens, x, weight, to);
      });
}

BERTH_OUT_OF_LINE void fused_loss_buffers(const array& hidden, const head_source& head,
                                          const array& labels, const array& loss,
                                          const loss_gradients& buffers,
                                          const loss_settings& settings) {
  const recording_scope off(false);
  loss_tokens tokens = tokens_for_head(settings, hidden, head.extents, labels);
  run_fused_pass(settings, tokens, as_rows(hidden), as_rows(head.values()),
                 checked_buffers(settings, buffers, loss, hidden.extents, head.extents));
  tokens.finish(settings, {loss, buffers.input.accumulate});
}

BERTH_OUT_OF_LINE variable log_probabilities(const variable& hidden, const head_source& head,
                                             const array& labels, loss_settings settings) {
  settings = for_log_probabilities(std::move(settings));
  return negated_losses(settings.operation, fused_loss(hidden, head, labels, settings));
}

}  // namespace berth::detail
