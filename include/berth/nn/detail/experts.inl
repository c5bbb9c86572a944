// The experts of a layer as one node of the graph.
#pragma once

#include <berth/nn/detail/expert_projection.hpp>
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/experts.hpp>

namespace berth::detail {

class experts_node {
 public:
  /// `added` is optional. With `only_graph` it is the result, which only starts a backward pass.
  BERTH_LAZY static variable run(const variable& x, const routing_data& routes,
                                 const experts_data& layers, i64 first_expert,
                                 const variable& added, bool only_graph) {
    check(x.value.extents, routes, layers);
    const dtype type = x.value.type;
    const pass_context& pass = pass_context::current();
    std::vector origins{x.origin, routes.weights.origin, added.origin};
    std::vector inner{layers.gate};
    if (!layers.fused()) inner.push_back(layers.up);
    experts_node self{
        {dispatch(as_dense(routes.chosen), first_expert, layers.gate.extents()[0]),
         layers.scratch_bytes, pass},
        {inner, layers.inputs_first, layers.gate_up_bias, layers.gate_up_adapter, pass, origins},
        {{layers.down}, layers.inputs_first, layers.down_bias, layers.down_adapter, pass, origins},
        layers.gating};
    self.type_ = x.value.place().takes_addresses(type) ? type : dtype::f32;
    self.weights_ = as_dense(routes.weights.value);
    const array input = as_rows(x.value);
    if (self.inner_.needs_input()) self.x_ = input;
    const std::vector<array> out = self.forward(input, only_graph);
    const array y = only_graph
                        ? added.value
                        : self.rows().combine(out[0], type, added ? as_rows(added.value) : array{});
    return record("experts", y, std::move(origins), std::move(self));
  }

  BERTH_LAZY void operator()(const array& dy, gradient_sink& inputs) {
    outer_.start_backward(gemms_, {rows().gather(as_rows(dy), type_)});
    array product = outer_.input_gradient(gemms_);
    array d_weights = filled(dy.place(), dtype::f32, (*weights_).extents, 0.0F);
    const array through_bias = outer_.factors_gradient(gemms_);
    launch(dy.place(), expert_gate_backward_kernel{.gate = half(0).write_rows(),
                                                   .up = half(1).write_rows(),
                                                   .y = product.write_rows(),
                                                   .rule = rule_,
                                                   .choice_in = rows().table().choice_in,
                                                   .weights = (*weights_).read().as<float>(),
                                                   .through_bias = through_bias.read_rows(),
                                                   .d_weights = d_weights.write().as<float>(),
                                                   .size = {rows().rows(), product.extents[1], 4}});
    outer_.parameter_gradients(gemms_, inputs, std::exchange(product, {}));
    outer_.end_backward();
    inner_.start_backward(gemms_, std::exchange(wide_, {}));
    inner_.parameter_gradients(gemms_, inputs, *x_ ? rows().gather(*x_, type_) : array{});
    if (inputs.wants(of_x))
      inputs.add(of_x, rows().combine(inner_.input_gradient(gemms_), dy.type));
    inputs.add(of_weights, std::move(d_weights));
    inputs.add(of_added, dy);
  }

 private:
  enum : std::uint8_t { of_x, of_weights, of_added };

  experts_node(grouped_gemm gemms, expert_projection inner, expert_projection outer,
               const expert_gate& gating)
      : gemms_(std::move(gemms)),
        inner_(std::move(inner)),
        outer_(std::move(outer)),
        rule_{gating.activation == gate_activation::silu ? gate_curve{gating.alpha, 0}
                                                         : gate_curve::gelu_tanh(),
              gating.limit, gating.up_offset, gating.interleaved} {}

  static void check(const shape& x, const routing_data& routes, const experts_data& layers) {
    const shape gate = stack_extents(layers.gate, layers.inputs_first);
    const shape down = stack_extents(layers.down, layers.inputs_first);
    if (layers.fused()) {
      require(
          down.rank() == 3 && down.elements() > 0 && gate == shape{down[0], 2 * down[2], down[1]},
          "experts: without `up`, the gate and down have shapes ", gate, " and ", down,
          ", not [experts, 2 * width, hidden] and [experts, hidden, width]");
    } else {
      const shape up = stack_extents(layers.up, layers.inputs_first);
      require(gate.rank() == 3 && gate.elements() > 0 && up == gate &&
                  down == shape{gate[0], gate[2], gate[1]},
              "experts: the gate, up and down have shapes ", gate, ", ", up, " and ", down,
              ", not twice [experts, width, hidden] and [experts, hidden, width]");
    }
    const expert_gate& gating = layers.gating;
    require(!gating.interleaved || layers.fused(),
            "experts: interleaved outputs are those of one stack, so leave `up` without a value");
    require(gating.limit > 0, "experts: the gate's limit is ", gating.limit, ", not positive");
    require(gating.alpha == 1 || gating.activation == gate_activation::silu,
            "experts: only silu takes an alpha");
    require(x.rank() == 2 && x[1] == gate[2], "experts: the input has shape ", x, ", not [tokens, ",
            gate[2], "]");
    const shape& chosen = routes.chosen.extents;
    require(chosen.rank() == 2 && chosen[0] == x[0] && routes.weights.value.extents == chosen,
            "experts: the chosen experts and their weights have shapes ", chosen, " and ",
            routes.weights.value.extents, ", not both [", x[0], ", active]");
  }

  const dispatch& rows() const { return gemms_.rows(); }

  /// The gate (0) or up (1), as the kernels take them.
  array half(i64 which) const {
    if (wide_.size() == 2) return wide_[static_cast<std::size_t>(which)];
    const i64 width = wide_[0].extents[1] / 2;
    return sliced(wide_[0], 1, rule_.interleaved ? 0 : which * width, width);
  }

  BERTH_LAZY std::vector<array> forward(const array& x, bool only_graph) {
    const array ones = inner_.has_bias()
                           ? rows().gather(filled(x.place(), type_, {x.extents[0], 1}, 1.0F), type_)
                           : array{};
    wide_ = inner_.forward(gemms_, rows().gather(x, type_), ones);
    const array product = rows().allocate_rows(type_, half(0).extents[1]);
    launch(x.place(), expert_gate_kernel{.gate = half(0).read_rows(),
                                         .up = half(1).read_rows(),
                                         .y = product.write_rows(),
                                         .rule = rule_,
                                         .choice_in = rows().table().choice_in,
                                         .weights = (*weights_).read().as<float>(),
                                         .size = {rows().rows(), product.extents[1], 4}});
    if (!recording()) wide_.clear();
    return outer_.forward(gemms_, product,
                          outer_.has_bias() ? rows().gather_choices(*weights_, type_) : array{},
                          only_graph);
  }

  grouped_gemm gemms_;
  expert_projection inner_, outer_;
  gate_rule rule_;
  dtype type_ = dtype::f32;  ///< of all rows
  saved x_, weights_;
  std::vector<array> wide_;  ///< the gate and `up`, or one array with both
};

BERTH_OUT_OF_LINE variable experts_variable(const variable& x, const routing_data& routes,
                                            const experts_data& layers, i64 first, i64 all) {
  const array chosen = as_dense(routes.chosen);
  launch(chosen.place(), check_indices_kernel{.operation = "experts",
                                              .index = chosen.read(),
                                              .count = chosen.elements(),
                                              .available = all,
                                              .faults = chosen.place().faults(),
                                              .what = problem::index_outside});
  return experts_node::run(x, routes, layers, first, {}, false);
}

BERTH_OUT_OF_LINE routing_data routes_of(const variable& x, const mixture_data& layer) {
  const shape router = layer.router.weight.extents(), gate = layer.experts.gate.extents();
  require(router.rank() == 2 && gate.rank() == 3 && router[0] == gate[0],
          "experts: a router of shape ", router, " does not choose among experts of shape ", gate);
  return route_variable(linear_variable(x, layer.router, {}), layer.active, layer.renormalize);
}

BERTH_OUT_OF_LINE variable mixture_variable(const variable& x, const mixture_data& layer,
                                            const std::vector<i64>& lengths,
                                            const array& loss_scale, const variable& residual,
                                            bool only_graph) {
  const routing_data routes = routes_of(x, layer);
  return with_router_loss(experts_node::run(x, routes, layer.experts, 0, residual, only_graph),
                          routes, layer.router.weight, lengths, loss_scale);
}

BERTH_OUT_OF_LINE variable experts_sublayer_variable(const variable& x, const sublayer_data& layers,
                                                     const mixture_data& mixture,
                                                     const std::vector<i64>& lengths,
                                                     const array& loss_scale) {
  if (!layers.inner.empty() || layers.outer || !layers.adds_plainly()) {
    return sublayer_variable(x, layers, [&](const variable& normed) {
      return mixture_variable(normed, mixture, lengths, loss_scale);
    });
  }
  // The kernel that combines the experts' results also adds x.
  const variable normed = layers.norm.weight ? rms_norm_variable(x, layers.norm) : x;
  return final_gemm::offer([&](bool only_graph) {
    return mixture_variable(normed, mixture, lengths, loss_scale, x, only_graph);
  });
}

}  // namespace berth::detail
