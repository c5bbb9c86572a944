// What both halves of a block do around their middle, and the two middles.
#pragma once

#include <berth/nn/detail/attention_pass.hpp>
#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/detail/sublayer.hpp>

namespace berth::detail {

/// A middle has
///
///   forward(wide, outer, y)           adds outer's result to y; `wide` is inner's result
///   backward(outer, inputs) -> array  the gradient of `wide`, with the same margin
template <class Middle>
class sublayer_node {
 public:
  /// `make(origins)` gives the middle. The node's first input is x.
  template <class Make>
  static variable run(const char* name, const variable& x, const sublayer_data& layers,
                      const array& keys, bool only_graph, Make make) {
    const shape& extents = x.value.extents;
    require(extents.rank() == 2, name, ": the input has shape ", extents, ", not [tokens, hidden]");
    projection::node_inputs origins{x.origin};
    norm_pass norm(layers.norm, extents, origins);
    projection inner(layers.inner, extents, x.value.type, keys, true, origins);
    // The first of the inner layers, q or the gate, is as wide as the middle's result.
    projection outer(layers.outer, {extents[0], layers.inner.layers[0].weight.extents()[0]},
                     x.value.type, keys, true, origins);
    require(outer.outputs() == extents[1], name, ": its result has ", outer.outputs(),
            " columns, and cannot be added to an input of shape ", extents);
    Middle middle = make(origins);
    sublayer_node node(std::move(norm), std::move(inner), std::move(outer), std::move(middle));
    const array y = only_graph ? array{} : allocate_like(x.value);
    node.forward(y, as_rows(x.value));
    return record(name, only_graph ? x.value : y, std::move(origins), std::move(node));
  }

  void operator()(array dy, gradient_sink& inputs) {
    // Once the gradient has memory of its own, that serves every earlier block, margin and all.
    bool own = is_spare(dy, outer_.margin());
    if (!own && outer_.margin() > 0) {
      const array given = std::exchange(dy, allocate_with_margin(dy.place(), dy.type, dy.extents[0],
                                                                 dy.extents[1], outer_.margin()));
      assign(dy, given);
      own = true;
    }
    dy = as_rows(dy);
    outer_.start_backward(dy);
    inner_.start_backward(middle_.backward(outer_, inputs));
    outer_.end_backward();
    inner_.parameter_gradients(inputs, std::exchange(normed_, {}));
    if (!inputs.wants(0) && !norm_.wants_gradient(inputs)) return;
    array d_normed = allocate_like(dy);
    inner_.input_gradient({d_normed});
    inner_.end_backward();
    array& dx = own ? dy : d_normed;
    norm_.backward(inputs, dx, d_normed, dy);
    inputs.add(0, std::move(dx));
  }

 private:
  sublayer_node(norm_pass norm, projection inner, projection outer, Middle middle)
      : norm_(std::move(norm)),
        inner_(std::move(inner)),
        outer_(std::move(outer)),
        middle_(std::move(middle)) {}

  void forward(const array& y, const array& x) {
    const i64 rows = x.extents[0];
    normed_ = inner_.allocate_input(rows);
    std::vector<array> dropped = inner_.adapters().allocate_dropped(normed_);
    norm_.forward(normed_, x, y, inner_.adapters().describe(dropped));
    array wide = allocate_with_margin(x.place(), x.type, rows, inner_.outputs(),
                                      larger(inner_.margin(), outer_.margin()));
    inner_.forward({wide}, normed_, std::move(dropped));
    if (!inner_.needs_input()) normed_ = {};
    middle_.forward(std::move(wide), outer_, y);
  }

  norm_pass norm_;
  projection inner_, outer_;
  Middle middle_;
  array normed_;
};

/// SwiGLU. The gradients overwrite the gate and `up`.
class gated_middle {
 public:
  void forward(array wide, projection& outer, const array& y) {
    wide_ = std::move(wide);
    // With dropout the backward pass writes a masked product in any case.
    replaces_up_ = y && y.type != dtype::f16 && !outer.adapters().drops();
    if (y)
      pass().forward(outer, {y, true});
    else
      outer.skip_forward();
  }

  array backward(projection& outer, gradient_sink& inputs) {
    const gated_pass kept = pass();
    kept.backward(outer, inputs, kept.gate, kept.up);
    return std::move(wide_);
  }

 private:
  gated_pass pass() const {
    const i64 half = wide_.extents[1] / 2;
    return {sliced(wide_, 1, 0, half), sliced(wide_, 1, half, half), replaces_up_};
  }

  array wide_;
  bool replaces_up_ = false;
};

/// The heads' norms, RoPE and attention. The first two work in place.
class attention_middle {
 public:
  attention_middle(const attention_sublayer_data& layers, i64 tokens, const array& rotary,
                   const std::vector<i64>& lengths, projection::node_inputs& origins)
      : rotary_(as_dense(rotary)) {
    size_ = rotary.rank() > 0 ? rotary.extents[-1] : 0;
    std::array<shape, 3> extents;
    for (std::size_t i = 0; i < 3; ++i) {
      const i64 outputs = layers.inner.layers[i].weight.extents()[0];
      require(size_ > 0 && outputs % size_ == 0, "attention: ", outputs,
              " outputs are not whole heads for a rotary table of shape ", rotary.extents);
      extents[i] = {tokens, outputs / size_, size_};
    }
    heads_ = extents[0][1];
    key_heads_ = extents[1][1];
    check_rotary_table(extents[0], rotary.extents);
    rows_ = checked_rows("attention", extents[0], extents[1], extents[2], lengths);
    if (layers.q_norm.weight) q_norm_.emplace(layers.q_norm, extents[0], origins);
    if (layers.k_norm.weight) k_norm_.emplace(layers.k_norm, extents[1], origins);
  }

  void forward(array wide, projection& outer, const array& y) {
    wide_ = std::move(wide);
    out_ = outer.allocate_input(wide_.extents[0]);
    const attention_arrays data = kept();
    if (q_norm_) q_norm_->forward_in_place(data.q);
    if (k_norm_) k_norm_->forward_in_place(data.k);
    turn(wide_, 1);
    pass_.emplace(data, rows_, attention_rule{.scale = usual_scale(size_)},
                  attention_engine::of(wide_.place()));
    pass_->forward(data);
    outer.forward({y, true}, out_);
    if (!outer.needs_input() && !pass_->needs_result()) out_ = {};
  }

  array backward(projection& outer, gradient_sink& inputs) {
    outer.parameter_gradients(inputs, out_);
    const i64 tokens = wide_.extents[0];
    const array d_out = outer.allocate_input(tokens);
    outer.input_gradient({d_out});
    array d_wide =
        allocate_strided(wide_.place(), wide_.type, tokens, wide_.extents[1], wide_.strides[0]);
    attention_arrays data = kept();
    data.d_out = heads_of(d_out, 0, heads_);
    data.dq = heads_of(d_wide, 0, heads_);
    data.dk = heads_of(d_wide, heads_, key_heads_);
    data.dv = heads_of(d_wide, heads_ + key_heads_, key_heads_);
    pass_->backward(data);
    wide_ = out_ = {};
    turn(d_wide, -1);
    if (q_norm_) q_norm_->backward(inputs, data.dq, data.dq);
    if (k_norm_) k_norm_->backward(inputs, data.dk, data.dk);
    return d_wide;
  }

 private:
  array heads_of(const array& x, i64 first, i64 count) const {
    return as_heads(sliced(x, 1, first * size_, count * size_), size_);
  }

  attention_arrays kept() const {
    return {.q = heads_of(wide_, 0, heads_),
            .k = heads_of(wide_, heads_, key_heads_),
            .v = heads_of(wide_, heads_ + key_heads_, key_heads_),
            .out = out_ ? heads_of(out_, 0, heads_) : array{}};
  }

  void turn(const array& wide, float direction) const {
    const array queries_and_keys = heads_of(wide, 0, heads_ + key_heads_);
    turn_into(queries_and_keys, queries_and_keys, *rotary_, direction);
  }

  saved rotary_;
  i64 size_ = 0, heads_ = 0, key_heads_ = 0;
  attention_rows rows_;
  std::optional<norm_pass> q_norm_, k_norm_;
  std::optional<attention_pass> pass_;
  array wide_, out_;
};

BERTH_OUT_OF_LINE void join_weights(layer_group& group) {
  i64 outputs = 0;
  i64 ranks = 0;
  for (const linear_data& layer : group.layers) {
    if (layer.weight.packed || layer.weight.plain.origin) return;
    outputs += layer.weight.extents()[0];
    if (layer.adapter.a) ranks += layer.adapter.a.value.extents[0];
  }
  if (group.layers.size() == 1 && margin_for(ranks) == 0) return;
  const array& model = group.layers[0].weight.plain.value;
  group.joined =
      allocate_joined(model.place(), model.type, {outputs, model.extents[1]}, margin_for(ranks));
  group.joined.memory->mark_scratch();  // any forward pass may write its margins
  i64 first = 0;
  for (linear_data& layer : group.layers) {
    array& values = layer.weight.plain.value;
    const array own = sliced(group.joined, 0, first, values.extents[0]);
    assign(own, std::exchange(values, own));
    first += own.extents[0];
  }
}

BERTH_OUT_OF_LINE variable attention_sublayer(const variable& x,
                                              const attention_sublayer_data& layers,
                                              const array& rotary, const std::vector<i64>& lengths,
                                              const array& keys) {
  return sublayer_node<attention_middle>::run(
      "attention", x, layers, keys, false, [&](projection::node_inputs& origins) {
        return attention_middle(layers, x.value.extents[0], rotary, lengths, origins);
      });
}

BERTH_OUT_OF_LINE variable feed_forward_sublayer(const variable& x, const sublayer_data& layers,
                                                 const array& keys, bool only_graph) {
  return sublayer_node<gated_middle>::run(
      "feed-forward", x, layers, keys, only_graph, [&](projection::node_inputs&) {
        const shape gate = layers.inner.layers[0].weight.extents();
        const shape up = layers.inner.layers[1].weight.extents();
        require(gate == up, "feed-forward: the gate's weight has shape ", gate,
                ", but that of what it gates has ", up);
        return gated_middle();
      });
}

}  // namespace berth::detail
