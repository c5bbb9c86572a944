// Layer normalisation as a node of the graph.
#pragma once

#include <berth/detail/backend/kernels/layer_norm.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/layer_norm.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// The inputs are x, the weight and the bias. `x` and `dy` are [rows, columns].
BERTH_LAZY inline void layer_norm_backward(gradient_sink& inputs, const array& x,
                                           const array& weight, const array& statistics,
                                           const array& dy) {
  const i64 rows = x.extents[0];
  const i64 columns = x.extents[1];
  const auto* records = statistics.read().as<row_statistics>();
  if (inputs.wants(0)) {
    // In a residual stream this adds to the gradient that came around the block.
    const gradient_buffer dx = inputs.buffer(0);
    launch(x.place(), layer_norm_backward_kernel{.x = x.read_rows(),
                                                 .dy = dy.read_rows(),
                                                 .dx = {dx.data.write(), columns},
                                                 .weight = weight.read(),
                                                 .statistics = records,
                                                 .size = {rows, columns, 2},
                                                 .accumulate = dx.accumulate});
  }
  if (!inputs.wants(1) && !inputs.wants(2)) return;
  const array weight_terms = allocate(
      x.place(), dtype::f32, {divide_up(rows, layer_norm_parameters_kernel::span), columns});
  const array bias_terms = allocate_like(weight_terms);
  launch(x.place(), layer_norm_parameters_kernel{.x = x.read_rows(),
                                                 .dy = dy.read_rows(),
                                                 .weight_terms = weight_terms.write_rows(),
                                                 .bias_terms = bias_terms.write_rows(),
                                                 .statistics = records,
                                                 .rows = rows,
                                                 .columns = columns});
  if (inputs.wants(1)) inputs.add(1, sum_to(weight_terms, {columns}));
  if (inputs.wants(2)) inputs.add(2, sum_to(bias_terms, {columns}));
}

BERTH_OUT_OF_LINE variable layer_norm_variable(const variable& input, const variable& weight,
                                               const variable& bias, float epsilon) {
  const shape& extents = input.value.extents;
  require(extents.rank() >= 1 && weight.value.extents == shape{extents[-1]} &&
              bias.value.extents == weight.value.extents,
          "layer_norm: a weight of shape ", weight.value.extents, " and a bias of shape ",
          bias.value.extents, " do not both fit the last axis of ", extents);
  require(epsilon >= 0, "layer_norm: epsilon is ", epsilon, ", and must be at least 0");
  const array x = as_rows(input.value);
  const array factors = as_dense(weight.value);
  const array shifts = as_dense(bias.value);
  const array y = allocate_like(input.value);
  const array statistics = allocate_records<row_statistics>(x.place(), x.extents[0]);
  launch(x.place(), layer_norm_kernel{.x = x.read_rows(),
                                      .y = {y.write(), extents[-1]},
                                      .weight = factors.read(),
                                      .bias = shifts.read(),
                                      .statistics = statistics.write().as<row_statistics>(),
                                      .size = {x.extents[0], extents[-1], 2},
                                      .epsilon = epsilon});
  return record("layer_norm", y, {input.origin, weight.origin, bias.origin},
                [statistics, rows = saved(x), kept = saved(factors)](const array& gradient,
                                                                     gradient_sink& inputs) {
                  layer_norm_backward(inputs, *rows, *kept, statistics, as_rows(gradient));
                });
}

}  // namespace berth::detail
