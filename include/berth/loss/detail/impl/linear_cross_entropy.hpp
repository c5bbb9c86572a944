// When the fused loss computes its gradients: in the forward pass, or in the backward pass.
#pragma once

#include <berth/loss/detail/fused.hpp>
#include <berth/loss/linear_cross_entropy.hpp>

#include <array>

namespace berth::detail {

BERTH_OUT_OF_LINE head_source::head_source(const variable& plain)
    : extents(plain.value.extents),
      origin(plain.origin),
      values([kept = saved(plain.value)] { return *kept; }) {}

inline loss_tokens tokens_for_head(const loss_settings& settings, const array& hidden,
                                   const shape& head, const array& labels) {
  require(hidden.rank() >= 1 && head.rank() == 2 && hidden.extents[-1] == head[1],
          settings.operation, ": hidden states of shape ", hidden.extents,
          " do not fit a weight of shape ", head, ", which is [vocabulary, hidden]");
  return {settings, hidden.extents, labels, head[0], /*may_compact=*/true};
}

/// The gradients in the forward pass, while each chunk of logits exists; backward only scales them.
inline variable fused_loss_early(const variable& hidden, const head_source& head,
                                 loss_tokens& tokens, const loss_settings& settings) {
  const array rows = as_rows(hidden.value);
  const array weight = as_rows(head.values());
  const bool direct = settings.accumulate_into_grad && head.origin && head.origin->leaf;
  loss_gradients to;
  if (hidden.origin) to.input.data = allocate_like(rows);
  if (settings.bias.origin) to.bias.data = allocate(rows.place(), dtype::f32, {head.extents[0]});
  if (head.origin && !direct) to.weight.data = allocate(rows.place(), dtype::f32, head.extents);
  loss_gradients all = to;
  if (direct) {
    // A new buffer becomes the leaf's only once it is written.
    array fresh;
    all.weight = writable(head.origin->gradient ? head.origin->gradient : fresh, *head.origin);
  }
  fused_pass(settings, tokens, rows, weight, all).run();
  if (direct) head.origin->gradient = all.weight.data;
  return record(settings.operation, tokens.finish(settings),
                {hidden.origin, head.origin, settings.bias.origin},
                [to = std::move(to), direct, name = settings.operation](
                    const array& upstream, gradient_sink& inputs) mutable {
                  device& place = upstream.place();
                  if (direct)
                    launch(place, expect_one_kernel{.operation = name,
                                                    .value = reading<float>(upstream),
                                                    .faults = place.faults()});
                  pass_on(inputs, 0, std::move(to.input.data), upstream);
                  pass_on(inputs, 1, std::move(to.weight.data), upstream);
                  pass_on(inputs, 2, std::move(to.bias.data), upstream);
                });
}

/// The loss alone. If a gradient is wanted, backward computes the logits again.
inline variable fused_loss_late(const variable& hidden, const head_source& head,
                                loss_tokens& tokens, const loss_settings& settings) {
  const array rows = as_rows(hidden.value);
  fused_pass(settings, tokens, rows, as_rows(head.values()), {}).run();
  const array loss = tokens.finish(settings);
  // Sums over chunks need float, and only a leaf's gradient always has that type.
  const auto in_float = [](const std::shared_ptr<node>& x) {
    return x && (x->leaf || x->type == dtype::f32);
  };
  return record(settings.operation, loss, {hidden.origin, head.origin, settings.bias.origin},
                [tokens, settings, kept = saved(rows), values = head.values,
                 direct = std::array{false, in_float(head.origin), in_float(settings.bias.origin)}](
                    const array& upstream, gradient_sink& inputs) {
                  const array& x = *kept;
                  const auto buffer = [&](std::size_t input) -> gradient_buffer {
                    if (!inputs.wants(input)) return {};
                    if (direct[input]) return inputs.buffer(input);
                    return {input == 0 ? allocate_like(x)
                                       : allocate(x.place(), dtype::f32, inputs.extents(input))};
                  };
                  const array weight = as_rows(values());
                  loss_gradients to{buffer(0), buffer(1), buffer(2), upstream};
                  fused_pass(settings, tokens, x, weight, to).run();
                  pass_on(inputs, 0, std::move(to.input.data), {});
                  if (!direct[1]) pass_on(inputs, 1, to.weight.data, {});
                  if (!direct[2]) pass_on(inputs, 2, to.bias.data, {});
                });
}

BERTH_OUT_OF_LINE variable fused_loss(const variable& hidden, const head_source& head,
                                      const array& labels, const loss_settings& settings) {
  loss_tokens tokens = tokens_for_head(settings, hidden.value, head.extents, labels);
  // A token's dX scales with its own upstream gradient, but dW mixes those of all tokens.
  const bool mixes_tokens = head.origin || settings.bias.origin;
  const bool early = recording() && (hidden.origin || mixes_tokens) &&
                     may_round_early(settings, hidden.value.type) &&
                     !(tokens.per_token() && mixes_tokens);
  return early ? fused_loss_early(hidden, head, tokens, settings)
               : fused_loss_late(hidden, head, tokens, settings);
}

BERTH_OUT_OF_LINE void fused_loss_buffers(const array& hidden, const head_source& head,
                                          const array& labels, const array& loss,
                                          const loss_gradients& buffers,
                                          const loss_settings& settings) {
  const recording_scope off(false);
  loss_tokens tokens = tokens_for_head(settings, hidden, head.extents, labels);
  fused_pass(settings, tokens, as_rows(hidden), as_rows(head.values()),
             checked_buffers(settings, buffers, loss, hidden.extents, head.extents))
      .run();
  tokens.finish(settings, {loss, buffers.input.accumulate});
}

BERTH_OUT_OF_LINE variable log_probabilities(const variable& hidden, const head_source& head,
                                             const array& labels, loss_settings settings) {
  require(settings.reduce != reduction::sum && !settings.n_items && settings.smoothing == 0 &&
              !settings.class_weight && !settings.token_weight && settings.z_loss == 0,
          settings.operation,
          ": a log-probability takes no reduction, n_items, label_smoothing, class_weight, "
          "token_weight or z_loss");
  settings.reduce = reduction::none;
  const variable losses = fused_loss(hidden, head, labels, settings);
  const auto negated = [](const array& x) {
    array out = allocate_like(x);
    map_into(out, formula::subtract, 0.0F, x);
    return out;
  };
  return record(settings.operation, negated(losses.value), {losses.origin},
                [negated](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, negated(gradient));
                });
}

}  // namespace berth::detail
