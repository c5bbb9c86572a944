// Shared by the plain and the vocabulary-parallel cross-entropy of materialized logits.
#pragma once

#include <berth/loss/detail/tokens.hpp>

namespace berth::detail {

inline void check_given_logits(const loss_settings& settings, const array& logits) {
  require(logits.rank() >= 1, settings.operation,
          ": the logits are a scalar; their last axis is the vocabulary");
  require(settings.path != loss_path::epilogue, settings.operation,
          ": only the fused loss has the epilogue path");
}

/// Calls `pass(gradient, upstream)` to write the logits' gradient, and sums that into the bias's.
inline void pass_over_logits(
    const array& rows, const loss_gradients& to,
    const std::function<void(const gradient_buffer&, const array&)>& pass) {
  // The bias needs this pass's gradient alone, without what has accumulated before.
  const bool apart = to.bias.data && (!to.input.data || to.input.accumulate);
  const gradient_buffer gradient = apart ? gradient_buffer{allocate_like(rows)} : to.input;
  pass(gradient, as_dense(to.upstream, dtype::f32));
  if (to.bias.data) add_column_sums(to.bias, gradient.data);
  if (apart && to.input.data) map_into(to.input.data, formula::add, to.input.data, gradient.data);
}

/// Buffers for the gradients of the logits and the bias. Reuses `rows` if it has no other owner.
inline loss_gradients gradients_over(const array& rows, bool with_bias, const array& upstream) {
  return {.input = {rows.exclusive() ? rows : allocate_like(rows)},
          .bias = {with_bias ? allocate(rows.place(), dtype::f32, {rows.extents[1]}) : array{}},
          .upstream = upstream};
}

}  // namespace berth::detail
