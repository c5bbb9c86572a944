// The normalisation as a node of the graph.
#pragma once

#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/norm.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable rms_norm_variable(const variable& input, const norm_data& norm) {
  std::vector origins{input.origin};
  norm_pass pass(norm, input.value.extents, origins);
  const array y = allocate_like(input.value);
  pass.forward(as_rows(y), as_rows(input.value), {});
  return record("rms_norm", y, std::move(origins),
                [pass = std::move(pass)](const array& gradient, gradient_sink& inputs) mutable {
                  // In a residual stream this adds to the gradient that came around the block.
                  const gradient_buffer sum =
                      inputs.wants(0) ? inputs.buffer(0) : gradient_buffer{};
                  const array dx = sum.data ? as_rows(sum.data) : array{};
                  pass.backward(inputs, dx, as_rows(gradient), sum.accumulate ? dx : array{});
                });
}

}  // namespace berth::detail
