// The fused loss's autograd nodes, which compute the gradients in forward or recompute in backward.
#pragma once

#include <berth/loss/detail/tokens.hpp>

#include <array>

namespace berth::detail {

inline void check_head(const loss_settings& settings, const array& hidden, const shape& head) {
  require(hidden.rank() >= 1 && head.rank() == 2 && hidden.extents[-1] == head[1],
          settings.operation, ": hidden states of shape ", hidden.extents,
          " do not fit a weight of shape ", head, ", which is [vocabulary, hidden]");
}

/// Whether the forward pass can compute the gradients. With per-token losses, dX can be scaled
/// afterwards, but dW sums over tokens and so needs the upstream gradients first.
inline bool differentiates_early(const variable& hidden, const head_source& head,
                                 const loss_settings& settings) {
  const bool mixes_tokens = head.origin || settings.bias.origin;
  return recording() && (hidden.origin || mixes_tokens) &&
         may_round_early(settings, hidden.value.type) &&
         !(settings.reduce == reduction::none && mixes_tokens);
}

/// Gradients computed in the forward pass, while each chunk of logits exists. Backward only scales
/// them.
class early_gradients {
 public:
  /// `rows` are the hidden states.
  early_gradients(const variable& hidden, const array& rows, const head_source& head,
                  const loss_settings& settings)
      : origins_{hidden.origin, head.origin, settings.bias.origin},
        direct_(settings.accumulate_into_grad && head.origin && head.origin->leaf) {
    if (hidden.origin) to_.input.data = allocate_like(rows);
    if (settings.bias.origin) to_.bias.data = allocate(rows.place(), dtype::f32, {head.extents[0]});
    if (direct_) {
      // A new buffer becomes the leaf's only once it is written.
      array fresh;
      to_.weight = writable(head.origin->gradient ? head.origin->gradient : fresh, *head.origin);
    } else if (head.origin) {
      to_.weight.data = allocate(rows.place(), dtype::f32, head.extents);
    }
  }

  const loss_gradients& buffers() const { return to_; }

  /// Records the node. Call it after the pass has filled `buffers()`.
  BERTH_LAZY variable node_of(const char* name, array loss) && {
    if (direct_) origins_[1]->gradient = std::exchange(to_.weight.data, {});
    return record(name, std::move(loss), std::move(origins_),
                  [to = std::move(to_), direct = direct_, name](const array& upstream,
                                                                gradient_sink& inputs) mutable {
                    device& place = upstream.place();
                    if (direct)
                      launch(place, expect_one_kernel{.operation = name,
                                                      .value = reading<float>(upstream),
                                                      .faults = place.faults()});
                    add_scaled_gradient(inputs, 0, std::move(to.input.data), upstream);
                    add_scaled_gradient(inputs, 1, std::move(to.weight.data), upstream);
                    add_scaled_gradient(inputs, 2, std::move(to.bias.data), upstream);
                  });
  }

 private:
  std::vector<std::shared_ptr<node>> origins_;
  bool direct_;
  loss_gradients to_;
};

/// A node whose backward function computes the logits again, with `pass(rows, weight, gradients)`.
BERTH_LAZY inline variable recomputing_node(
    const variable& hidden, const array& rows, const head_source& head,
    const loss_settings& settings, const array& loss,
    std::function<void(const array&, const array&, const loss_gradients&)> pass) {
  // Sums over chunks need float, and only a leaf's gradient always has that type.
  const auto in_float = [](const std::shared_ptr<node>& x) {
    return x && (x->leaf || x->type == dtype::f32);
  };
  return record(settings.operation, loss, {hidden.origin, head.origin, settings.bias.origin},
                [pass = std::move(pass), kept = saved(rows), values = head.values,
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
                  pass(x, weight, to);
                  add_scaled_gradient(inputs, 0, std::move(to.input.data), {});
                  if (!direct[1]) add_scaled_gradient(inputs, 1, to.weight.data, {});
                  if (!direct[2]) add_scaled_gradient(inputs, 2, to.bias.data, {});
                });
}

/// Settings for the per-token negative log-likelihood. Throws for options that would change it.
inline loss_settings for_log_probabilities(loss_settings settings) {
  require(settings.reduce != reduction::sum && !settings.n_items && settings.smoothing == 0 &&
              !settings.class_weight && !settings.token_weight && settings.z_loss == 0,
          settings.operation,
          ": a log-probability takes no reduction, n_items, label_smoothing, class_weight, "
          "token_weight or z_loss");
  settings.reduce = reduction::none;
  return settings;
}

BERTH_LAZY inline variable negated_losses(const char* name, const variable& losses) {
  const auto negated = [](const array& x) {
    array out = allocate_like(x);
    map_into(out, formula::subtract, 0.0F, x);
    return out;
  };
  return record(name, negated(losses.value), {losses.origin},
                [negated](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, negated(gradient));
                });
}

}  // namespace berth::detail
