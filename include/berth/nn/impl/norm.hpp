// The normalisation, and its gradient.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/reduce.hpp>
#include <berth/nn/norm.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable rms_norm_variable(const variable& input, const variable& weight,
                                             float epsilon) {
  require(input.value.rank() >= 1 && weight.value.extents == shape{input.value.extents[-1]},
          "rms_norm: a weight of shape ", weight.value.extents, " does not fit the last axis of ",
          input.value.extents);
  const array x = as_dense(input.value);
  const array w = as_dense(weight.value);
  const array y = allocate_like(x);
  const grid size{leading(x.extents).elements(), x.extents[-1], 2};
  launch(x.place(), rms_norm_kernel{{}, x.read(), w.read(), y.write(), size, epsilon});
  return record("rms_norm", y, {input.origin, weight.origin},
                [size, epsilon, kept = saved(x), gain = saved(w)](const array& gradient,
                                                                  gradient_sink& inputs) {
                  const array dy = as_dense(gradient);
                  const view values = (*kept).read();
                  const view gains = (*gain).read();
                  const array terms =
                      inputs.wants(1) ? allocate(dy.place(), dtype::f32, {size.rows, size.columns})
                                      : array{};
                  // In a residual stream this adds to the gradient that came around the block.
                  const gradient_buffer dx = inputs.wants(0) ? inputs.buffer(0) : gradient_buffer{};
                  launch(dy.place(), rms_norm_backward_kernel{{},
                                                              values,
                                                              gains,
                                                              dy.read(),
                                                              dx.data.write(),
                                                              dx.accumulate,
                                                              terms.write(),
                                                              size,
                                                              epsilon});
                  if (terms) inputs.add(1, sum_to(terms, {size.columns}));
                });
}

}  // namespace berth::detail
