// What both halves of a block do around their middle, and the two middles.
#pragma once

#include <berth/nn/detail/attention_pass.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/sublayer.hpp>

namespace berth::detail {

/// A middle has
///
///   forward(wide, outer, y)           gives y outer's result; `wide` is inner's result
///   backward(outer, inputs) -> array  the gradient of `wide`, with the same margin
template <class Middle>
class sublayer_node {
 public:
  /// `make(origins)` gives the middle, whose result has `width` columns. The node's first input is
  /// x. With `only_graph` the result's elements are not computed: it only starts a backward pass.
  /// The inner layers' outputs, and the middle's result, get `padding` more columns of zeros.
  template <class Make>
  static variable run(const char* name, const variable& x, const sublayer_data& layers, i64 width,
                      const array& keys, bool only_graph, Make make, i64 padding = 0) {
    const shape& extents = x.value.extents;
    require(extents.rank() == 2, name, ": the input has shape ", extents, ", not [tokens, hidden]");
    node_inputs origins{x.origin};
    norm_pass norm(layers.norm, extents, origins);
    projection inner(layers.inner, extents, x.value.type, {keys}, origins,
                     {true, true, {.outputs = padding}});
    projection outer({layers.outer}, {extents[0], width}, x.value.type, {keys}, origins,
                     {true, true, {.inputs = padding}});
    require(outer.outputs() == extents[1], name, ": its result has ", outer.outputs(),
            " columns, and cannot be added to an input of shape ", extents);
    Middle middle = make(origins);
    sublayer_node node(std::move(norm), std::move(inner), std::move(outer), std::move(middle));
    if (layers.output_norm.weight) node.output_norm_.emplace(layers.output_norm, extents, origins);
    const array y = only_graph ? array{} : allocate_like(x.value);
    node.forward(y, as_rows(x.value));
    return record(name, only_graph ? x.value : y, std::move(origins), std::move(node));
  }

  void operator()(array dy, gradient_sink& inputs) {
    // Once the gradient has memory of its own, that serves every earlier block, margin and all.
    const i64 margin = output_norm_ ? 0 : outer_.padding();
    bool own = is_spare(dy, margin);
    if (!own && margin > 0) {
      const array given = std::exchange(dy, with_outer_padding(dy));
      assign(dy, given);
      own = true;
    }
    dy = as_rows(dy);
    outer_.start_backward(output_norm_ ? through_output_norm(dy, inputs) : dy);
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

  array with_outer_padding(const array& like) const {
    return allocate_padded(like.place(), like.type, like.extents[0], like.extents[1],
                           outer_.padding());
  }

  array through_output_norm(const array& dy, gradient_sink& inputs) {
    array d_branch = with_outer_padding(dy);
    output_norm_->backward(inputs, d_branch, dy);
    return d_branch;
  }

  void forward(const array& y, const array& x) {
    const i64 rows = x.extents[0];
    normed_ = inner_.allocate_input(rows);
    std::vector<array> dropped = inner_.adapters().allocate_dropped(normed_);
    norm_.forward(
        normed_, x,
        {.copy = output_norm_ ? array{} : y, .dropped = inner_.adapters().describe(dropped)});
    array wide = allocate_padded(x.place(), x.type, rows, inner_.outputs(),
                                 larger(inner_.padding(), outer_.padding()));
    inner_.forward({wide}, normed_, std::move(dropped));
    if (!inner_.needs_input()) normed_ = {};
    if (!output_norm_)
      return middle_.forward(std::move(wide), outer_, {.data = y, .accumulate = true});
    const array branch = allocate_like(y);
    middle_.forward(std::move(wide), outer_, {.data = branch});
    output_norm_->forward(y, branch, {.added = x});
  }

  norm_pass norm_;
  std::optional<norm_pass> output_norm_;
  projection inner_, outer_;
  Middle middle_;
  array normed_;
};

/// The gate. The gradients overwrite it and `up`.
class gated_middle {
 public:
  explicit gated_middle(gate_curve curve) : curve_(curve) {}

  void forward(array wide, projection& outer, const gradient_buffer& y) {
    wide_ = std::move(wide);
    // With dropout the backward pass writes a masked product in any case.
    replaces_up_ = y.data && y.data.type != dtype::f16 && !outer.adapters().drops();
    if (y.data)
      pass().forward(outer, y);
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
    return {sliced(wide_, 1, 0, half), sliced(wide_, 1, half, half), replaces_up_, curve_};
  }

  gate_curve curve_;
  array wide_;
  bool replaces_up_ = false;
};

/// The heads' norms, RoPE and attention. The first two work in place.
class attention_middle {
 public:
  /// `queries` is the width of q.
  attention_middle(const layer_group& inner, i64 queries, const attention_settings& settings,
                   i64 tokens, node_inputs& origins)
      : rotary_(as_dense(settings.rotary)), cache_(settings.cache) {
    const array& rotary = settings.rotary;
    size_ = settings.head_size.value_or(rotary.rank() > 0 ? rotary.extents[-1] : 0);
    rotary_size_ = settings.rotary_size.value_or(size_);
    const i64 rest = inner[0].weight.extents()[0] - queries;
    require(inner.size() == 3 || (rest > 0 && rest % 2 == 0), "attention: the ", queries + rest,
            " outputs of its input layer are not ", queries, " queries and as many keys as values");
    std::array<shape, 3> extents;
    for (std::size_t i = 0; i < 3; ++i) {
      const i64 outputs =
          inner.size() == 3 ? inner[i].weight.extents()[0] : (i == 0 ? queries : rest / 2);
      require(size_ > 0 && outputs % size_ == 0, "attention: ", outputs,
              " outputs are not whole heads for a rotary table of shape ", rotary.extents);
      extents[i] = {tokens, outputs / size_, size_};
    }
    heads_ = extents[0][1];
    key_heads_ = extents[1][1];
    check_rotary_table(extents[0], rotary.extents, rotary_size_);
    rows_ = checked_rows("attention", extents[0], extents[1], extents[2], settings.options.lengths);
    rule_ = checked_rule("attention", settings.options, size_);
    if (settings.q_norm.weight) q_norm_.emplace(settings.q_norm, extents[0], origins);
    if (settings.k_norm.weight) k_norm_.emplace(settings.k_norm, extents[1], origins);
  }

  void forward(array wide, projection& outer, const gradient_buffer& y) {
    wide_ = std::move(wide);
    out_ = outer.allocate_input(wide_.extents[0]);
    const attention_arrays data = kept();
    if (q_norm_) q_norm_->forward_in_place(data.q);
    if (k_norm_) k_norm_->forward_in_place(data.k);
    turn(wide_, 1);
    if (cache_ != nullptr && cache_->take(data, rows_, rule_)) return outer.forward(y, out_);
    pass_.emplace(data, rows_, rule_, attention_engine::of(wide_.place()));
    pass_->forward(data);
    outer.forward(y, out_);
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
    if (rotary_size_ > 0) turn_into(queries_and_keys, queries_and_keys, *rotary_, direction);
  }

  saved rotary_;
  attention_cache* cache_;
  i64 size_ = 0, rotary_size_ = 0, heads_ = 0, key_heads_ = 0;
  sequence_lengths rows_;
  attention_rule rule_;
  std::optional<norm_pass> q_norm_, k_norm_;
  std::optional<attention_pass> pass_;
  array wide_, out_;
};

BERTH_OUT_OF_LINE variable attention_half(const variable& x, const sublayer_data& layers,
                                          const attention_settings& settings, const array& keys) {
  const layer_group& inner = layers.inner;
  require(inner.size() == 1 || inner.size() == 3, "attention: it has ", inner.size(),
          " input layers; give q, k and v, or one layer whose outputs are all three");
  const i64 width =
      inner.size() == 1 ? layers.outer.weight.extents()[1] : inner[0].weight.extents()[0];
  return sublayer_node<attention_middle>::run(
      "attention", x, layers, width, keys, false, [&](node_inputs& origins) {
        return attention_middle(inner, width, settings, x.value.extents[0], origins);
      });
}

/// The zeros that a gated MLP adds to its width: none unless all its weights can have them.
inline i64 padding_for(const sublayer_data& layers, const shape& input) {
  const i64 zeros = width_padding(layers.outer.weight.place(), layers.inner[0].weight.extents()[0]);
  if (zeros == 0 || layers.inner.size() != 2 || input.rank() != 2) return 0;
  const auto takes = [&](const layer_group& group, zero_padding own) {
    return projection::takes_zeros(group, own, input[0], pass_context::current());
  };
  return takes(layers.inner, {.outputs = zeros}) && takes({layers.outer}, {.inputs = zeros}) ? zeros
                                                                                             : 0;
}

BERTH_OUT_OF_LINE variable feed_forward_half(const variable& x, const sublayer_data& layers,
                                             gate_curve curve, const array& keys) {
  const layer_group& inner = layers.inner;
  require(inner.size() == 1 || inner.size() == 2, "feed-forward: it has ", inner.size(),
          " input layers; give the gate and up, or one layer whose outputs are both");
  const shape gate = inner.front().weight.extents();
  const shape up = inner.back().weight.extents();
  require(gate == up, "feed-forward: the gate's weight has shape ", gate,
          ", but that of what it gates has ", up);
  require(inner.size() == 2 || gate[0] % 2 == 0, "feed-forward: the ", gate[0],
          " outputs of its input layer cannot be halved into the gate and up");
  const auto run = [&](bool only_graph) {
    return sublayer_node<gated_middle>::run(
        "feed-forward", x, layers, inner.size() == 1 ? gate[0] / 2 : gate[0], keys, only_graph,
        [&](node_inputs&) { return gated_middle(curve); }, padding_for(layers, x.value.extents));
  };
  // A norm's backward pass needs the product itself.
  return layers.output_norm.weight ? run(false) : final_gemm::offer(run);
}

}  // namespace berth::detail
