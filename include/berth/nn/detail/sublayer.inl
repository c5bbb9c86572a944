// The residual sublayer's nodes.
//
// Around any mixer there are two: the norm with the input projections, and the output projection
// with the residual addition. Around attention or a gate, one node lays out all arrays in between.
// So both projections get LoRA padding, and the mixer works in place where the first GEMM wrote.
// In both forms the norm leaves a copy of x, to which the last GEMM adds.
#pragma once

#include <berth/nn/detail/attention_pass.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/detail/token_tiles.hpp>
#include <berth/nn/sublayer.hpp>

namespace berth::detail {

/// inputs(norm(x)), where x is the node's first input.
struct sublayer_input {
  norm_pass norm;
  projection layers;
  i64 hidden;
  array normed{};

  BERTH_LAZY sublayer_input(const sublayer_data& data, const array& x, node_inputs& origins,
                            projection_operands operands)
      : norm(data.norm, x.extents, origins),
        layers(data.inner, x.extents, x.type, data.pass, origins, operands),
        hidden(x.extents[1]) {}

  /// The result has that much LoRA `padding`. `copy` is optional, and gets x.
  BERTH_LAZY array forward(const array& x, const array& copy, i64 padding) {
    normed = layers.allocate_input(x.extents[0]);
    std::vector<array> dropped = layers.adapters().allocate_dropped(normed);
    norm.forward(normed, x, {.copy = copy, .dropped = layers.adapters().describe(dropped)});
    array projected = allocate_padded(x.place(), x.type, x.extents[0], layers.outputs(), padding);
    layers.forward({projected}, normed, std::move(dropped));
    if (!layers.needs_input()) normed = {};
    return projected;
  }

  /// Returns the gradient of norm(x), or nothing if the norm's backward pass is not needed.
  BERTH_LAZY array backward(gradient_sink& inputs, array dy) {
    layers.start_backward(dy);
    layers.parameter_gradients(inputs, std::exchange(normed, {}));
    if (!inputs.wants(0) && !norm.wants_gradient(inputs)) return {};
    array d_normed = allocate(dy.place(), dy.type, {dy.extents[0], hidden});
    dy = {};
    layers.input_gradient({d_normed});
    layers.end_backward();
    return d_normed;
  }
};

/// y = x + multiplier * output_norm(branch)
class residual_sum {
 public:
  BERTH_LAZY residual_sum(const sublayer_data& data, const shape& x, node_inputs& origins)
      : multiplier_(data.multiplier) {
    if (data.output_norm.weight) norm_.emplace(data.output_norm, x, origins);
  }

  bool plain() const { return !norm_ && multiplier_ == 1; }

  /// `write(buffer)` computes the branch. If y `holds_x` already, the branch is added to it.
  template <class Write>
  void forward(const array& y, const array& x, bool holds_x, Write write) {
    if (holds_x) return write(gradient_buffer{y, true});
    const array branch = norm_ ? allocate_like(y) : y;
    write(gradient_buffer{branch});
    add(y, x, branch);
  }

  BERTH_LAZY void add(const array& y, const array& x, const array& branch) {
    if (norm_ && multiplier_ == 1) return norm_->forward(y, branch, {.added = x});
    if (norm_) norm_->forward(y, branch, {});
    if (multiplier_ != 1) map_into(y, formula::multiply, norm_ ? y : branch, multiplier_);
    map_into(y, formula::add, x, multiplier_ != 1 ? y : branch);
  }

  /// The branch's gradient: dy itself, or a new array with that much LoRA `padding`.
  BERTH_LAZY array backward(gradient_sink& inputs, const array& dy, i64 padding) {
    if (plain()) return dy;
    array d_branch = allocate_padded(dy.place(), dy.type, dy.extents[0], dy.extents[1], padding);
    if (multiplier_ != 1) map_into(d_branch, formula::multiply, dy, multiplier_);
    if (norm_) norm_->backward(inputs, d_branch, multiplier_ != 1 ? d_branch : dy);
    return d_branch;
  }

 private:
  std::optional<norm_pass> norm_;
  float multiplier_;
};

inline void check_sublayer(const char* name, const shape& x, const sublayer_data& layers) {
  require(x.rank() == 2, name, ": the input has shape ", x, ", not [tokens, hidden]");
  require(std::isfinite(layers.multiplier), name, ": the multiplier is ", layers.multiplier,
          ", which is not finite");
}

inline void check_branch(const char* name, const shape& x, i64 columns) {
  require(columns == x[1], name, ": its result has ", columns,
          " columns, and cannot be added to an input of shape ", x);
}

/// The node after any mixer. Its first inputs are x and the mixer's result.
struct sublayer_output_node {
  residual_sum residual;
  std::optional<projection> outer{};
  saved mixed{};

  BERTH_LAZY void operator()(array dy, gradient_sink& inputs) {
    if (const array d_branch = residual.backward(inputs, as_rows(dy), 0); outer) {
      outer->start_backward(d_branch);
      outer->backward(inputs, 1, *mixed);
      outer->end_backward();
    } else {
      inputs.add(1, d_branch);
    }
    inputs.add(0, std::move(dy));
  }
};

BERTH_LAZY inline variable projected_input(const variable& x, const sublayer_data& layers,
                                           const array& copy) {
  if (layers.inner.empty()) return rms_norm_variable(x, layers.norm);
  node_inputs origins{x.origin};
  sublayer_input input(layers, x.value, origins, {.padded_x = true});
  array projected = input.forward(as_rows(x.value), copy, 0);
  return record("sublayer input", std::move(projected), std::move(origins),
                [input = std::move(input)](array dy, gradient_sink& inputs) mutable {
                  dy = as_rows(dy);
                  if (const array d_normed = input.backward(inputs, std::move(dy)))
                    input.norm.add_to_input(inputs, d_normed);
                });
}

BERTH_OUT_OF_LINE variable sublayer_variable(const variable& x, const sublayer_data& layers,
                                             const std::function<variable(variable)>& mixer) {
  const char* name = "residual_sublayer";
  const shape& extents = x.value.extents;
  check_sublayer(name, extents, layers);
  const bool holds_x = !layers.inner.empty() && layers.outer && layers.adds_plainly();
  array y = holds_x ? allocate_like(x.value) : array{};
  const variable mixed = mixer(projected_input(x, layers, y));
  const shape& width = mixed.value.extents;
  require(width.rank() == 2 && width[0] == extents[0], name, ": the mixer's result has shape ",
          width, ", not [", extents[0], ", width]");
  const auto finish = [&](bool only_graph) {
    node_inputs origins{x.origin, mixed.origin};
    sublayer_output_node node{{layers, extents, origins}};
    if (layers.outer)
      node.outer.emplace(layer_group{*layers.outer}, width, x.value.type, layers.pass, origins);
    check_branch(name, extents, node.outer ? node.outer->outputs() : width[1]);
    const array rows = as_rows(mixed.value);
    if (!y && !only_graph) y = allocate_like(x.value);
    if (only_graph) {
      node.outer->skip_forward();
    } else if (node.outer) {
      node.residual.forward(y, as_rows(x.value), holds_x,
                            [&](const gradient_buffer& to) { node.outer->forward(to, rows); });
    } else {
      node.residual.add(y, as_rows(x.value), rows);
    }
    if (node.outer && node.outer->needs_input()) node.mixed = rows;
    return record(name, only_graph ? x.value : y, std::move(origins), std::move(node));
  };
  // The output norm's backward pass needs the final GEMM's result.
  return layers.outer && !layers.output_norm.weight ? final_gemm::offer(finish) : finish(false);
}

/// A whole sublayer as one node. Its mixer has
///
///   forward(projected, outer, y)      gives y the output projection's result
///   backward(outer, inputs) -> array  the gradient of `projected`, with the same padding
template <class Mixer>
class fused_sublayer {
 public:
  /// `make(origins)` gives the mixer, whose result has `width` columns. With `only_graph` the
  /// result is not computed, and only starts a backward pass. Each input projection's outputs, and
  /// the mixer's result, get `zeros` more columns.
  template <class Make>
  static variable run(const char* name, const variable& x, const sublayer_data& layers, i64 width,
                      bool only_graph, Make make, i64 zeros = 0) {
    const shape& extents = x.value.extents;
    node_inputs origins{x.origin};
    fused_sublayer node{{layers, x.value, origins, {true, true, {.outputs = zeros}}},
                        {{*layers.outer},
                         {extents[0], width},
                         x.value.type,
                         layers.pass,
                         origins,
                         {true, true, {.inputs = zeros}}},
                        make(origins),
                        {layers, extents, origins}};
    check_branch(name, extents, node.outer_.outputs());
    const array y = only_graph ? array{} : allocate_like(x.value);
    node.forward(y, as_rows(x.value));
    return record(name, only_graph ? x.value : y, std::move(origins), std::move(node));
  }

  void operator()(array dy, gradient_sink& inputs) {
    // Once the gradient has padded memory of its own, that serves every earlier block too.
    const i64 padding = residual_.plain() ? outer_.padding() : 0;
    bool own = is_spare(dy, padding);
    if (!own && padding > 0) {
      const array given = std::exchange(
          dy, allocate_padded(dy.place(), dy.type, dy.extents[0], dy.extents[1], padding));
      assign(dy, given);
      own = true;
    }
    dy = as_rows(dy);
    outer_.start_backward(residual_.backward(inputs, dy, outer_.padding()));
    array d_projected = mixer_.backward(outer_, inputs);
    outer_.end_backward();
    array d_normed = input_.backward(inputs, std::move(d_projected));
    if (!d_normed) return;
    array& dx = own ? dy : d_normed;
    input_.norm.backward(inputs, dx, d_normed, dy);
    inputs.add(0, std::move(dx));
  }

 private:
  fused_sublayer(sublayer_input input, projection outer, Mixer mixer, residual_sum residual)
      : input_(std::move(input)),
        outer_(std::move(outer)),
        mixer_(std::move(mixer)),
        residual_(std::move(residual)) {}

  void forward(const array& y, const array& x) {
    array projected = input_.forward(x, residual_.plain() ? y : array{},
                                     larger(input_.layers.padding(), outer_.padding()));
    residual_.forward(y, x, residual_.plain() || !y, [&](const gradient_buffer& to) {
      mixer_.forward(std::move(projected), outer_, to);
    });
  }

  sublayer_input input_;
  projection outer_;
  Mixer mixer_;
  residual_sum residual_;
};

BERTH_LAZY inline gated_pass halves_of(const array& gate_up, gate_activation activation,
                                       bool replaces_up = false) {
  const i64 half = gate_up.extents[1] / 2;
  return {sliced(gate_up, 1, 0, half), sliced(gate_up, 1, half, half), replaces_up,
          activation == gate_activation::silu ? gate_curve{} : gate_curve::gelu_tanh()};
}

/// SwiGLU or GeGLU. Backward overwrites gate and up with their gradients.
class fused_gate {
 public:
  explicit fused_gate(gate_activation activation) : activation_(activation) {}

  BERTH_LAZY void forward(array gate_up, projection& outer, const gradient_buffer& y) {
    gate_up_ = std::move(gate_up);
    if (!y.data) return outer.skip_forward();
    // With dropout the backward pass writes a masked product in any case.
    replaces_up_ = y.data.type != dtype::f16 && !outer.adapters().drops();
    halves_of(gate_up_, activation_, replaces_up_).forward(outer, y);
  }

  BERTH_LAZY array backward(projection& outer, gradient_sink& inputs) {
    const gated_pass kept = halves_of(gate_up_, activation_, replaces_up_);
    kept.backward(outer, inputs, kept.gate, kept.up);
    return std::move(gate_up_);
  }

 private:
  gate_activation activation_;
  array gate_up_;
  bool replaces_up_ = false;
};

BERTH_OUT_OF_LINE variable gate_variable(const variable& gate_up, gate_activation activation) {
  const shape& extents = gate_up.value.extents;
  require(extents.rank() == 2 && extents[1] % 2 == 0, "gated_mixer: the input has shape ", extents,
          ", not [tokens, 2 * width]");
  const array rows = as_rows(gate_up.value);
  const array y = allocate(rows.place(), rows.type, {extents[0], extents[1] / 2});
  halves_of(rows, activation).multiply_gate(y, {});
  return record("gated_mixer", y, {gate_up.origin},
                [activation, kept = saved(rows)](const array& dy, gradient_sink& inputs) {
                  array dx = allocate_like(*kept);
                  const gated_pass d = halves_of(dx, activation);
                  halves_of(*kept, activation).gate_gradients(as_rows(dy), d.gate, d.up, {}, {});
                  inputs.add(0, std::move(dx));
                });
}

/// The zeros that a gated MLP adds to its width: none unless all its weights can have them.
BERTH_LAZY inline i64 width_zeros(const sublayer_data& layers, i64 tokens) {
  const i64 zeros =
      width_padding(layers.outer->weight.place(), layers.inner[0].weight.extents()[0]);
  const auto takes = [&](const layer_group& group, zero_padding own) {
    return projection::takes_zeros(group, own, tokens, layers.pass.context);
  };
  const bool pads = zeros > 0 && layers.inner.size() == 2 &&
                    takes(layers.inner, {.outputs = zeros}) &&
                    takes({*layers.outer}, {.inputs = zeros});
  return pads ? zeros : 0;
}

BERTH_OUT_OF_LINE variable gated_sublayer_variable(const variable& x, const sublayer_data& layers,
                                                   gate_activation activation) {
  const char* name = "feed-forward";
  check_sublayer(name, x.value.extents, layers);
  const layer_group& inner = layers.inner;
  require(inner.size() == 1 || inner.size() == 2, name, ": it has ", inner.size(),
          " input layers; give the gate and up, or one layer whose outputs are both");
  require(layers.outer.has_value(), name, ": its output layer has no weight");
  const shape gate = inner.front().weight.extents();
  const shape up = inner.back().weight.extents();
  require(gate == up, name, ": the gate's weight has shape ", gate,
          ", but that of what it gates has ", up);
  require(inner.size() == 2 || gate[0] % 2 == 0, name, ": the ", gate[0],
          " outputs of its input layer cannot be halved into the gate and up");
  const auto run = [name, activation, width = inner.size() == 1 ? gate[0] / 2 : gate[0]](
                       const variable& rows, const sublayer_data& own, bool only_graph) {
    // The output norm's backward pass needs the final GEMM's result.
    return fused_sublayer<fused_gate>::run(
        name, rows, own, width, only_graph && !own.output_norm.weight,
        [&](node_inputs&) { return fused_gate(activation); },
        width_zeros(own, rows.value.extents[0]));
  };
  if (token_tiles::serve(x, layers)) return token_tiles::run(name, x, layers, run);
  const auto whole = [&](bool only_graph) { return run(x, layers, only_graph); };
  return layers.output_norm.weight ? whole(false) : final_gemm::offer(whole);
}

/// The keys and values that a layer produces for later ones, and the gradient that those return.
struct produced_kv {
  array values, gradient;
};

/// The norms, RoPE and attention on q, k and v side by side. All but the last work in place. Keys
/// and values that are not both among the inputs have an array of their own.
class fused_heads {
 public:
  /// `widths` are those of q, k and v among the inputs. `produced` is optional.
  BERTH_LAZY fused_heads(const attention_data& mixer, i64 tokens, std::array<i64, 3> widths,
                         node_inputs& origins, std::shared_ptr<produced_kv> produced = {})
      : rotary_(as_dense(mixer.rotary)),
        query_scale_(mixer.query_scale),
        cache_(mixer.cache),
        size_(head_size_of(mixer)),
        rotary_size_(mixer.rotary_size.value_or(size_)),
        consumes_(mixer.sharing == kv_sharing::consumes),
        keys_are_values_(mixer.keys_are_values && !consumes_),
        produced_(std::move(produced)) {
    require(mixer.sharing == kv_sharing::none || mixer.shared != nullptr,
            "attention: a layer that shares keys and values is called as sublayer(x, context, kv)");
    if (consumes_) widths[1] = take_shared(*mixer.shared, tokens, origins);
    if (consumes_ || keys_are_values_) widths[2] = widths[1];
    std::array<shape, 3> extents;
    for (std::size_t i = 0; i < 3; ++i) {
      require(widths[i] % size_ == 0, "attention: ", widths[i], " outputs are not whole heads of ",
              size_, "; by default head_size is the rotary table's width");
      extents[i] = {tokens, widths[i] / size_, size_};
    }
    heads_ = extents[0][1];
    key_heads_ = extents[1][1];
    require(mixer.heads.value_or(heads_) == heads_, "attention: its layers have ", heads_,
            " query heads, but `heads` is ", mixer.heads.value_or(0));
    require(!mixer.query_scale || mixer.query_scale.extents == shape{tokens},
            "attention: query_scale has shape ", mixer.query_scale.extents, ", not [", tokens, "]");
    check_rotary_table(extents[0], mixer.rotary.extents, rotary_size_);
    sequences_ =
        checked_sequences("attention", extents[0], extents[1], extents[2], mixer.options.lengths);
    rule_ = checked_rule("attention", mixer.options, size_);
    if (mixer.q_norm.weight) q_norm_.emplace(mixer.q_norm, extents[0], origins);
    if (consumes_) return;
    if (mixer.k_norm.weight) k_norm_.emplace(mixer.k_norm, extents[1], origins);
    if (mixer.v_norm.weight) v_norm_.emplace(mixer.v_norm, extents[2], origins);
  }

  /// How many of q, k and v are among the inputs.
  static std::size_t inputs_of(const attention_data& mixer) {
    if (mixer.sharing == kv_sharing::consumes) return 1;
    return mixer.keys_are_values ? 2 : 3;
  }

  static i64 head_size_of(const attention_data& mixer) {
    const i64 size =
        mixer.head_size.value_or(mixer.rotary.rank() > 0 ? mixer.rotary.extents[-1] : 0);
    require(size > 0, "attention: the head size is ", size,
            "; set head_size, or give a rotary table");
    return size;
  }

  /// Splits the `columns` of all inputs, of which so many are `queries`.
  BERTH_LAZY static std::array<i64, 3> widths_of(const attention_data& mixer, i64 columns,
                                                 i64 queries) {
    const i64 rest = columns - queries;
    if (inputs_of(mixer) == 1) return {columns, 0, 0};
    const bool has_values = inputs_of(mixer) == 3;
    require(queries > 0 && rest > 0 && (!has_values || rest % 2 == 0), "attention: the ", columns,
            " outputs of its input layer are not ", queries,
            has_values ? " queries and as many keys as values" : " queries and some keys");
    return {queries, has_values ? rest / 2 : rest, has_values ? rest / 2 : 0};
  }

  BERTH_LAZY void attend(array qkv, const array& out) {
    qkv_ = std::move(qkv);
    if (keys_are_values_) {
      const i64 tokens = qkv_.extents[0], width = key_heads_ * size_;
      const array both = allocate(qkv_.place(), qkv_.type, {tokens, 2, width});
      assign(both, as_heads(after_queries(qkv_), width));
      own_kv_ = reshaped(both, {tokens, 2 * width});
    }
    const attention_arrays data = arrays_with(out);
    if (q_norm_) q_norm_->forward_in_place(data.q);
    if (k_norm_) k_norm_->forward_in_place(data.k);
    if (v_norm_) v_norm_->forward_in_place(data.v);
    rotate(qkv_, kv(), 1);
    if (produced_) produced_->values = copied(kv(), qkv_.type);
    if (cache_ != nullptr && cache_->attend(data, sequences_, rule_)) return;
    pass_.emplace(data, sequences_, rule_, attention_engine::of(qkv_.place()));
    pass_->forward(data);
  }

  bool needs_result() const { return pass_ && pass_->needs_result(); }

  /// Returns the gradient of the inputs, in their layout.
  BERTH_LAZY array gradient(gradient_sink& inputs, array out, const array& d_out) {
    array d_qkv = allocate_strided(qkv_.place(), qkv_.type, qkv_.extents[0], qkv_.extents[1],
                                   qkv_.strides[0]);
    const array d_kv = has_own_kv() ? allocate_like(kv()) : after_queries(d_qkv);
    attention_arrays data = arrays_with(std::exchange(out, {}));
    data.d_out = heads_of(d_out, 0, heads_);
    data.dq = heads_of(d_qkv, 0, heads_);
    data.dk = heads_of(d_kv, 0, key_heads_);
    data.dv = heads_of(d_kv, key_heads_, key_heads_);
    pass_->backward(data);
    qkv_ = {};
    own_kv_ = {};
    if (produced_ && produced_->gradient)
      map_into(d_kv, formula::add, d_kv, std::exchange(produced_->gradient, {}));
    rotate(d_qkv, d_kv, -1);
    if (q_norm_) q_norm_->backward(inputs, data.dq, data.dq);
    if (k_norm_) k_norm_->backward(inputs, data.dk, data.dk);
    if (v_norm_) v_norm_->backward(inputs, data.dv, data.dv);
    if (keys_are_values_)
      map_into(heads_of(d_qkv, heads_, key_heads_), formula::add, data.dk, data.dv);
    if (consumes_) inputs.add(shared_input_, d_kv);
    return d_qkv;
  }

  // These two make it the mixer of a `fused_sublayer`.
  BERTH_LAZY void forward(array qkv, projection& outer, const gradient_buffer& y) {
    out_ = outer.allocate_input(qkv.extents[0]);
    attend(std::move(qkv), out_);
    outer.forward(y, out_);
    if (!outer.needs_input() && !needs_result()) out_ = {};
  }

  BERTH_LAZY array backward(projection& outer, gradient_sink& inputs) {
    outer.parameter_gradients(inputs, out_);
    const array d_out = outer.allocate_input(qkv_.extents[0]);
    outer.input_gradient({d_out});
    return gradient(inputs, std::move(out_), d_out);
  }

 private:
  array heads_of(const array& x, i64 first, i64 count) const {
    return as_heads(sliced(x, 1, first * size_, count * size_), size_);
  }

  /// Returns the keys' width.
  BERTH_LAZY i64 take_shared(const variable& shared, i64 tokens, node_inputs& origins) {
    require(bool{shared.value},
            "attention: the layer consumes keys and values, but no earlier one has produced any");
    const shape& extents = shared.value.extents;
    require(extents.rank() == 2 && extents[0] == tokens && extents[1] % 2 == 0,
            "attention: the shared keys and values have shape ", extents, ", not [", tokens,
            ", 2 * width]");
    tensor_use_hook::notify(shared.origin);
    shared_kv_ = as_dense(shared.value);
    shared_input_ = origins.size();
    origins.push_back(shared.origin);
    return extents[1] / 2;
  }

  bool has_own_kv() const { return consumes_ || keys_are_values_; }

  array after_queries(const array& x) const {
    return sliced(x, 1, heads_ * size_, x.extents[1] - heads_ * size_);
  }

  array kv() const {
    if (consumes_) return *shared_kv_;
    return keys_are_values_ ? own_kv_ : after_queries(qkv_);
  }

  BERTH_LAZY attention_arrays arrays_with(const array& out) const {
    return {.q = heads_of(qkv_, 0, heads_),
            .k = heads_of(kv(), 0, key_heads_),
            .v = heads_of(kv(), key_heads_, key_heads_),
            .out = out ? heads_of(out, 0, heads_) : array{}};
  }

  /// RoPE and the queries' scale. With a `direction` of -1 this is their gradient.
  BERTH_LAZY void rotate(const array& qkv, const array& keys_and_values, float direction) const {
    const auto apply = [&](const array& x) {
      if (rotary_size_ > 0) apply_rope(x, x, *rotary_, direction);
    };
    apply(heads_of(qkv, 0, heads_ + (has_own_kv() ? 0 : key_heads_)));
    if (keys_are_values_) apply(heads_of(keys_and_values, 0, key_heads_));
    if (const array& factors = *query_scale_) {
      const array queries = sliced(qkv, 1, 0, heads_ * size_);
      map_into(queries, formula::multiply, queries, reshaped(factors, {factors.elements(), 1}));
    }
  }

  saved rotary_, query_scale_, shared_kv_;
  block_state* cache_;
  i64 size_, rotary_size_, heads_ = 0, key_heads_ = 0;
  bool consumes_, keys_are_values_;
  std::shared_ptr<produced_kv> produced_;
  std::size_t shared_input_ = 0;
  sequence_lengths sequences_;
  attention_rule rule_;
  std::optional<norm_pass> q_norm_, k_norm_, v_norm_;
  std::optional<attention_pass> pass_;
  array qkv_, own_kv_, out_;
};

BERTH_OUT_OF_LINE variable attention_mixer_variable(const variable& qkv,
                                                    const attention_data& mixer) {
  const shape& extents = qkv.value.extents;
  require(extents.rank() == 2, "attention_mixer: the input has shape ", extents,
          ", not [tokens, q, k and v]");
  require(mixer.heads.has_value(),
          "attention_mixer: a direct call needs `heads`, to tell q from k");
  const i64 queries = *mixer.heads * fused_heads::head_size_of(mixer);
  node_inputs origins{qkv.origin};
  fused_heads heads(mixer, extents[0], fused_heads::widths_of(mixer, extents[1], queries), origins);
  const array out = allocate(qkv.value.place(), qkv.value.type, {extents[0], queries});
  heads.attend(copied(qkv.value, qkv.value.type), out);
  const saved kept(heads.needs_result() ? out : array{});
  return record("attention_mixer", out, std::move(origins),
                [heads = std::move(heads), kept](const array& dy, gradient_sink& inputs) mutable {
                  inputs.add(0, heads.gradient(inputs, *kept, as_rows(dy)));
                });
}

BERTH_OUT_OF_LINE variable attention_sublayer_variable(const variable& x,
                                                       const sublayer_data& layers,
                                                       const attention_data& mixer) {
  const char* name = "attention";
  check_sublayer(name, x.value.extents, layers);
  const layer_group& inner = layers.inner;
  const std::size_t count = fused_heads::inputs_of(mixer);
  require(inner.size() == 1 || inner.size() == count, name, ": it has ", inner.size(),
          " input layers; give ",
          std::array{"only q, since it consumes keys and values",
                     "q and k, or one layer whose outputs are both",
                     "q, k and v, or one layer whose outputs are all three"}[count - 1]);
  require(layers.outer.has_value(), name, ": its output layer has no weight");
  const auto outputs = [&](std::size_t i) {
    return i < inner.size() ? inner[i].weight.extents()[0] : 0;
  };
  const std::array widths =
      inner.size() > 1
          ? std::array{outputs(0), outputs(1), outputs(2)}
          : fused_heads::widths_of(mixer, outputs(0), layers.outer->weight.extents()[1]);
  const auto produced =
      mixer.sharing == kv_sharing::produces ? std::make_shared<produced_kv>() : nullptr;
  variable y = fused_sublayer<fused_heads>::run(
      name, x, layers, widths[0], false, [&](node_inputs& origins) {
        return fused_heads(mixer, x.value.extents[0], widths, origins, produced);
      });
  if (produced) {
    *mixer.shared = second_result("shared keys and values", std::exchange(produced->values, {}), y,
                                  {produced, &produced->gradient});
  }
  return y;
}

}  // namespace berth::detail
