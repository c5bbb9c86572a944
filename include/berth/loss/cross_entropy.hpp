// The cross-entropy of given logits.
#pragma once

#include <berth/loss/tokens.hpp>

namespace berth {
namespace detail {

inline loss_tokens tokens_for_logits(const loss_settings& settings, const array& logits,
                                     const array& labels) {
  require(logits.rank() >= 1, settings.operation,
          ": the logits are a scalar; their last axis is the vocabulary");
  require(settings.path != loss_path::epilogue, settings.operation,
          ": only the fused loss has the epilogue path");
  return {settings, logits.extents, labels, logits.extents[-1], false};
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

[[gnu::noinline]] inline variable cross_entropy_variable(variable logits, const array& labels,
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
  const array loss = tokens.finish(settings);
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

inline void cross_entropy_buffers(const array& logits, const array& labels, const array& loss,
                                  const loss_gradients& buffers, const loss_settings& settings) {
  const recording_scope off(false);
  require(!buffers.weight.data, settings.operation, ": only the fused loss has a d_weight");
  loss_tokens tokens = tokens_for_logits(settings, logits, labels);
  run_cross_entropy(tokens, as_rows(logits),
                    checked_buffers(settings, buffers, loss, logits.extents, {}));
  tokens.finish(settings, {loss, buffers.input.accumulate});
}

}  // namespace detail

/// The cross-entropy of `logits` [..., vocabulary] against `labels` [...]: a scalar, or one value a
/// token. If no label counts, the loss and its gradient are 0. Logits that are moved in and have no
/// other owner are overwritten with their gradient, so the loss takes no memory of its own.
/// Does not wait: a label outside the vocabulary makes the loss NaN, and throws at the next wait.
template <Floating T, Index L, Device D>
tensor<float, D> cross_entropy(tensor<T, D> logits, const tensor<L, D>& labels,
                               const loss_options<D>& options = {}) {
  using detail::access;
  return access::make<float, D>(detail::cross_entropy_variable(
      access::take(std::move(logits)), access::of(labels).value, {"cross_entropy", options}));
}

/// The same without a graph: writes the loss and its gradients into `buffers`.
template <Floating T, Index L, Device D>
void cross_entropy_into(const tensor<T, D>& logits, const tensor<L, D>& labels,
                        const loss_buffers<T, D>& buffers, const loss_options<D>& options = {}) {
  using detail::access;
  detail::cross_entropy_buffers(access::of(logits).value, access::of(labels).value,
                                buffers.loss.data, detail::gradients_in(buffers),
                                {"cross_entropy_into", options});
}

// A braced list deduces nothing, so each twin names the types that it would have meant.
template <class Z, class Y, class Options = loss_options<detail::device_of<Z>>,
          class Fix = detail::advice<Z, Y, Options>>
void cross_entropy(const Z&, const Y&, const Options& = {}) = delete;

template <class Z, class Y,
          class Buffers = loss_buffers<typename Z::value_type, detail::device_of<Z>>,
          class Options = loss_options<detail::device_of<Z>>,
          class Fix = detail::advice<Z, Y, Buffers, Options>>
void cross_entropy_into(const Z&, const Y&, const Buffers&, const Options& = {}) = delete;

}  // namespace berth
