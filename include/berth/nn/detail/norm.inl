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
                  pass.add_to_input(inputs, as_rows(gradient));
                });
}

}  // namespace berth::detail
