// Applying a dropout mask.
#pragma once

#include <berth/detail/backend/kernels/dropout.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void check_probability(float probability) {
  require(probability >= 0 && probability < 1, "dropout: the probability ", probability,
          " is not at least 0 and below 1");
}

BERTH_OUT_OF_LINE void check_keys(const array& keys, const shape& x) {
  require(!keys || keys.elements() == leading(x).elements(), "dropout: keys of shape ",
          keys.extents, " do not fit the rows of ", x);
}

BERTH_OUT_OF_LINE array dropout_mask::operator()(const array& given) const {
  if (probability == 0) return given;
  check_probability(probability);
  check_keys(keys, given.extents);
  const grid size{leading(given.extents).elements(), given.rank() == 0 ? 1 : given.extents[-1], 4};
  const array x = as_dense(given);
  const array rows = as_dense(keys);
  array y = allocate_like(x);
  dropped_copies dropped{.count = 1, .keys = rows.read()};
  dropped.copies[0] = {{y.write(), size.columns}, {probability, seed}};
  launch(x.place(), dropout_kernel{.x = {x.read(), size.columns},
                                   .dropped = dropped,
                                   .size = size,
                                   .first_column = first_column});
  return y;
}

BERTH_OUT_OF_LINE variable dropout_variable(const variable& x, const dropout_mask& mask) {
  require(shard_watch::current() == nullptr || mask.probability == 0,
          "dropout: inside on_each or sum_of_each every part would get the same mask; call dropout "
          "on the sharded tensor");
  return record(
      "dropout", mask(x.value), {x.origin},
      [mask](const array& gradient, gradient_sink& inputs) { inputs.add(0, mask(gradient)); });
}

}  // namespace berth::detail
