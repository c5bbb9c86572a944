// Checking what a custom operation's backward returns.
#pragma once

#include <berth/ops/custom.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void add_custom_gradient(gradient_sink& inputs, std::size_t input,
                                           const variable& gradient) {
  if (!inputs.wants(input) || !gradient) return;
  require(gradient.value.extents == inputs.extents(input) && is_floating(gradient.value.type),
          "custom_op: backward returned ", gradient.value.type, " ", gradient.value.extents,
          " for input ", input, ", which has shape ", inputs.extents(input));
  inputs.add(input, gradient.value);
}

}  // namespace berth::detail
