// The nodes of the gated delta rule and of its mixer. The states between chunks would take more
// memory than all inputs together, so the backward pass computes them again.
#pragma once

#include <berth/detail/backend/cpu/tile_team.hpp>
#include <berth/detail/backend/kernels/delta_rule.hpp>
#include <berth/detail/backend/range.hpp>
#include <berth/nn/delta_rule.hpp>
#include <berth/nn/detail/convolution_pass.hpp>
#include <berth/nn/detail/gated_pass.hpp>
#include <berth/nn/detail/norm_pass.hpp>

namespace berth::detail {

/// The rule's inputs, or their gradients, with a row for each token. The last two are dense floats.
struct delta_arrays {
  array q, k, v, log_decay, beta;
};

struct delta_sizes {
  i64 key_heads, heads, key_size, value_size;

  void check(const char* operation) const {
    constexpr i64 most = i64{delta_problem::most_key_tiles} * tile_size;
    require(key_heads >= 1 && heads >= 1 && heads % key_heads == 0, operation, ": the ", heads,
            " value heads are no multiple of the ", key_heads, " key heads");
    require(key_size >= 1 && key_size <= most && value_size >= 1, operation,
            ": heads have keys of ", key_size, " and values of ", value_size,
            ", but need both, and keys of at most ", most);
  }
};

/// Making it normalizes q and k, and does the work within chunks, which both directions need.
class delta_pass {
 public:
  BERTH_LAZY delta_pass(delta_arrays given, const delta_sizes& size, const recurrent_pass& pass)
      : given_(std::move(given)),
        size_(size),
        pass_(&pass),
        place_(&given_.v.place()),
        no_weight_(filled(*place_, given_.v.type, {size.key_size}, 0.0F)),
        q_(normalized(given_.q, query_scale())),
        k_(normalized(given_.k, 1)),
        mixing_(allocate(*place_, given_.v.type, {tokens(), size.heads * 2 * tile_size})),
        log_sums_(allocate_like(given_.beta)) {
    launch(*place_, delta_prepare_kernel{problem(), given_.log_decay.read().as<float>()});
  }

  BERTH_LAZY array forward() const {
    array out = allocate_like(given_.v);
    const state_slots slots = pass_->slots(*place_, recurrent_state<>::delta_rule, state_size());
    launch(*place_,
           delta_scan_kernel{.problem = problem(), .out = out.write_rows(), .states = slots});
    return out;
  }

  BERTH_LAZY void backward(const delta_arrays& d, const array& d_out) const {
    const array written = allocate_like(given_.v);
    const array states = allocate(*place_, written.type, {tokens() / tile_size, state_size()});
    const array d_states = allocate_like(states);
    launch(*place_, delta_scan_kernel{.problem = problem(),
                                      .written = written.write_rows(),
                                      .boundaries = states.write()});
    launch(*place_, delta_scan_backward_kernel{problem(), d_out.read_rows(), d.v.write_rows(),
                                               d_states.write()});
    launch(*place_, delta_gradients_kernel{
                        problem(), d_out.read_rows(), written.read_rows(), states.read(),
                        d_states.read(), d.q.write_rows(), d.k.write_rows(), d.v.write_rows(),
                        d.log_decay.write().as<float>(), d.beta.write().as<float>()});
    normalize_backward(d.q, given_.q, query_scale());
    normalize_backward(d.k, given_.k, 1);
  }

 private:
  i64 tokens() const { return given_.v.extents[0]; }
  i64 state_size() const { return size_.heads * size_.key_size * size_.value_size; }
  float query_scale() const { return 1 / std::sqrt(static_cast<float>(size_.key_size)); }

  // The L2 norm is RMSNorm with this epsilon, and a constant factor in place of the weight.
  float epsilon() const { return 1e-6F / static_cast<float>(size_.key_size); }
  grid key_rows() const { return {tokens() * size_.key_heads, size_.key_size, 2}; }

  BERTH_LAZY array normalized(const array& x, float scale) const {
    array y = allocate_like(x);
    launch(*place_, rms_norm_kernel{.x = x.read_rows(),
                                    .weight = no_weight_.read(),
                                    .y = y.write_rows(),
                                    .copy = {},
                                    .added = {},
                                    .dropped = {},
                                    .heads = size_.key_heads,
                                    .size = key_rows(),
                                    .epsilon = epsilon(),
                                    .offset = scale * query_scale()});
    return y;
  }

  BERTH_LAZY void normalize_backward(const array& gradient, const array& x, float scale) const {
    launch(*place_, rms_norm_backward_kernel{.x = x.read_rows(),
                                             .weight = no_weight_.read(),
                                             .dy = gradient.read_rows(),
                                             .dx = gradient.write_rows(),
                                             .added = {},
                                             .weight_terms = nullptr,
                                             .heads = size_.key_heads,
                                             .size = key_rows(),
                                             .epsilon = epsilon(),
                                             .offset = scale * query_scale()});
  }

  delta_problem problem() const {
    return {.table = pass_->sequences.read(),
            .q = q_.read_rows(),
            .k = k_.read_rows(),
            .v = given_.v.read_rows(),
            .mixing = mixing_.write_rows(),
            .beta = given_.beta.read().as<float>(),
            .log_sums = log_sums_.write().as<float>(),
            .key_heads = size_.key_heads,
            .heads = size_.heads,
            .key_size = size_.key_size,
            .value_size = size_.value_size};
  }

  profiler_range range_{"delta rule"};
  delta_arrays given_;
  delta_sizes size_;
  const recurrent_pass* pass_;
  device* place_;
  array no_weight_, q_, k_, mixing_, log_sums_;
};

BERTH_OUT_OF_LINE variable delta_rule_variable(const variable& q, const variable& k,
                                               const variable& v, const variable& log_decay,
                                               const variable& beta,
                                               const std::vector<i64>& lengths,
                                               block_state* state) {
  const char* name = "gated_delta_rule";
  const shape &keys = k.value.extents, &values = v.value.extents;
  require(keys.rank() == 3 && values.rank() == 3 && q.value.extents == keys && keys[0] == values[0],
          name, ": q, k and v have the shapes ", q.value.extents, ", ", keys, " and ", values,
          ", not [tokens, heads, size] with the first two alike");
  require(log_decay.value.extents == leading(values) && beta.value.extents == leading(values), name,
          ": log_decay and beta have the shapes ", log_decay.value.extents, " and ",
          beta.value.extents, ", not ", leading(values));
  const delta_sizes size{keys[1], values[1], keys[2], values[2]};
  size.check(name);
  const auto rows = [](const array& x) {
    return as_rows(reshaped(x, {x.extents[0], x.extents[1] * x.extents[2]}));
  };
  const std::array<saved, 5> kept{rows(q.value), rows(k.value), rows(v.value),
                                  as_dense(log_decay.value), as_dense(beta.value)};
  const auto pass = recurrent_pass::start(name, v.value, lengths, state);
  const auto prepared = [kept, size, pass] {
    return delta_pass({*kept[0], *kept[1], *kept[2], *kept[3], *kept[4]}, size, pass);
  };
  return record(name, reshaped(prepared().forward(), values),
                {q.origin, k.origin, v.origin, log_decay.origin, beta.origin},
                [prepared, rows, keys](const array& dy, gradient_sink& inputs) {
                  device& place = dy.place();
                  std::array d{allocate(place, dy.type, keys), allocate(place, dy.type, keys),
                               allocate_like(dy), allocate(place, dtype::f32, leading(dy.extents)),
                               allocate(place, dtype::f32, leading(dy.extents))};
                  prepared().backward({rows(d[0]), rows(d[1]), rows(d[2]), d[3], d[4]}, rows(dy));
                  for (std::size_t i = 0; i < d.size(); ++i) inputs.add(i, std::move(d[i]));
                });
}

/// The node's inputs are the projections, a_log, dt_bias, and the weights of both layers.
class delta_mixer_node {
 public:
  static constexpr const char* name = "gated_delta_mixer";

  delta_mixer_node(const array& x, const delta_mixer_data& mixer, node_inputs& origins)
      : x_(as_rows(x)),
        a_log_(as_dense(mixer.a_log.value)),
        dt_bias_(as_dense(mixer.dt_bias.value)),
        convolution_(mixer.convolution, mixer.silu, origins),
        size_(sizes_of(x.extents, mixer, convolution_.channels())),
        norm_(mixer.norm, {size_.value_size}, origins) {}

  BERTH_LAZY array forward(const std::vector<i64>& lengths, block_state* state) {
    pass_ = recurrent_pass::start(name, *x_, lengths, state);
    out_ = delta_pass(rule_inputs(), size_, pass_).forward();
    array y = normed();
    gated_pass{z_in(*x_), y}.multiply_gate(y, {});
    return y;
  }

  BERTH_LAZY void operator()(array dy, gradient_sink& inputs) {
    const array& x = *x_;
    array dx = allocate_like(x);
    const array d_out = normed();
    gated_pass{z_in(x), d_out}.gate_gradients(as_rows(std::exchange(dy, {})), z_in(dx), d_out, {},
                                              {});
    norm_.backward(inputs, heads_of(d_out), heads_of(d_out));
    out_ = {};
    const array d_mixed = allocate_like(channels_in(x));
    const delta_arrays d = arrays_in(d_mixed);
    delta_pass(rule_inputs(), size_, pass_).backward(d, d_out);
    convolution_.backward(inputs, channels_in(dx), d_mixed, channels_in(x), pass_);
    launch_gates(d, dx);
    if (inputs.wants(1)) inputs.add(1, sum_to(d.log_decay, {size_.heads}));
    if (inputs.wants(2)) inputs.add(2, sum_to(d.beta, {size_.heads}));
    inputs.add(0, std::move(dx));
  }

 private:
  static delta_sizes sizes_of(const shape& x, const delta_mixer_data& mixer, i64 channels) {
    const shape &heads = mixer.a_log.value.extents, &norm = mixer.norm.weight.value.extents;
    require(heads.rank() == 1 && mixer.dt_bias.value.extents == heads && norm.rank() == 1, name,
            ": a_log, dt_bias and the norm's weight have the shapes ", heads, ", ",
            mixer.dt_bias.value.extents, " and ", norm, ", not [heads] twice and [value size]");
    const i64 values = heads[0] * norm[0], keys = channels - values;
    require(mixer.key_heads >= 1 && keys > 0 && keys % 2 == 0 && keys / 2 % mixer.key_heads == 0,
            name, ": the convolution's ", channels, " channels are not ", values,
            " values, and queries and keys of ", mixer.key_heads, " heads");
    const delta_sizes size{mixer.key_heads, heads[0], keys / 2 / mixer.key_heads, norm[0]};
    size.check(name);
    const i64 columns = channels + values + 2 * size.heads;
    require(x.rank() == 2 && x[1] == columns, name, ": the input has shape ", x, ", not [tokens, ",
            columns, "] for q, k, v, z, a and b");
    return size;
  }

  i64 values() const { return size_.heads * size_.value_size; }
  array channels_in(const array& x) const { return sliced(x, 1, 0, convolution_.channels()); }
  array z_in(const array& x) const { return sliced(x, 1, convolution_.channels(), values()); }
  array heads_of(const array& x) const {
    return reshaped(x, {x.extents[0], size_.heads, size_.value_size});
  }

  /// The parts of the convolution's result, and new arrays for the gates.
  BERTH_LAZY delta_arrays arrays_in(const array& mixed) const {
    const i64 keys = size_.key_heads * size_.key_size;
    const array gate = allocate(mixed.place(), dtype::f32, {mixed.extents[0], size_.heads});
    return {sliced(mixed, 1, 0, keys), sliced(mixed, 1, keys, keys),
            sliced(mixed, 1, 2 * keys, values()), gate, allocate_like(gate)};
  }

  /// With `dx`, it goes backward.
  BERTH_LAZY void launch_gates(const delta_arrays& own, const array& dx) const {
    const auto column = [&](const array& x, i64 which) {
      return x ? sliced(x, 1, x.extents[1] - (2 - which) * size_.heads, size_.heads) : array{};
    };
    launch(own.v.place(), delta_gates_kernel{.a = column(*x_, 0).read_rows(),
                                             .b = column(*x_, 1).read_rows(),
                                             .a_log = (*a_log_).read(),
                                             .dt_bias = (*dt_bias_).read(),
                                             .log_decay = own.log_decay.write_rows(),
                                             .beta = own.beta.write_rows(),
                                             .size = {own.v.extents[0], size_.heads, 16},
                                             .da = column(dx, 0).write_rows(),
                                             .db = column(dx, 1).write_rows()});
  }

  BERTH_LAZY delta_arrays rule_inputs() const {
    delta_arrays all = arrays_in(convolution_.forward(channels_in(*x_), pass_));
    launch_gates(all, {});
    return all;
  }

  array normed() {
    array y = allocate_like(out_);
    norm_.forward(heads_of(y), heads_of(out_), {});
    return y;
  }

  saved x_, a_log_, dt_bias_;
  convolution_pass convolution_;
  delta_sizes size_;
  norm_pass norm_;
  recurrent_pass pass_{packed_sequences(0)};
  array out_;
};

BERTH_OUT_OF_LINE variable delta_mixer_variable(const variable& inputs,
                                                const delta_mixer_data& mixer,
                                                const std::vector<i64>& lengths,
                                                block_state* state) {
  node_inputs origins{inputs.origin, mixer.a_log.origin, mixer.dt_bias.origin};
  delta_mixer_node node(inputs.value, mixer, origins);
  array y = node.forward(lengths, state);
  return record(delta_mixer_node::name, std::move(y), std::move(origins), std::move(node));
}

}  // namespace berth::detail
