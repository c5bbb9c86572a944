// The causal convolution as a node of the graph.
#pragma once

#include <berth/nn/convolution.hpp>
#include <berth/nn/detail/convolution_pass.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable convolution_variable(const variable& x, const variable& weight,
                                                bool silu, const std::vector<i64>& lengths,
                                                block_state* state) {
  const char* name = "causal_convolution";
  node_inputs origins;
  origins.push_back(x.origin);  // after a braced list of one, GCC 12 warns of array bounds
  const convolution_pass convolution(weight, silu, origins);
  require(x.value.rank() == 2 && x.value.extents[1] == convolution.channels(), name,
          ": the input has shape ", x.value.extents, ", not [tokens, ", convolution.channels(),
          "]");
  const array rows = as_rows(x.value);
  const auto pass = recurrent_pass::start(name, rows, lengths, state);
  return record(name, convolution.forward(rows, pass), std::move(origins),
                [convolution, pass, kept = saved(rows)](const array& dy, gradient_sink& inputs) {
                  array dx = allocate_like(*kept);
                  convolution.backward(inputs, dx, as_rows(dy), *kept, pass);
                  inputs.add(0, std::move(dx));
                });
}

}  // namespace berth::detail
