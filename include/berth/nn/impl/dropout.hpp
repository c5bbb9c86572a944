// Applying a dropout mask.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/launch.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array dropout_mask::operator()(const array& given) const {
  if (probability == 0) return given;
  require(probability > 0 && probability < 1, "dropout: the probability ", probability,
          " is not at least 0 and below 1");
  const grid size{leading(given.extents).elements(), given.rank() == 0 ? 1 : given.extents[-1], 4};
  require(!keys || keys.elements() == size.rows, "dropout: keys of shape ", keys.extents,
          " do not fit the rows of ", given.extents);
  const array x = as_dense(given);
  const array rows = as_dense(keys);
  array y = allocate_like(x);
  launch(x.place(), dropout_kernel{{}, x.read(), y.write(), rows.read(), seed, probability, size});
  return y;
}

BERTH_OUT_OF_LINE variable dropout_variable(const variable& x, const dropout_mask& mask) {
  return record(
      "dropout", mask(x.value), {x.origin},
      [mask](const array& gradient, gradient_sink& inputs) { inputs.add(0, mask(gradient)); });
}

}  // namespace berth::detail
