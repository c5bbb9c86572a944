// Each device sums its squared gradients, and scales them by the global factor.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/optim/clip.hpp>
#include <berth/optim/detail/table.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array clip_gradients(device& home, const parameter_list& parameters,
                                       float max_norm, const array& scale) {
  require(max_norm > 0, "clip_grad_norm: max_norm ", max_norm,
          " is not positive; pass infinity to leave the gradients unclipped");
  require(!scale || scale.elements() == 1, "clip_grad_norm: the loss scale has shape ",
          scale.extents, ", not one element");
  const auto groups = group_by_device(parameters);
  std::vector<parameter_table> tables;
  std::vector<array> sums;
  for (const device_parameters& group : groups) {
    const auto& table = tables.emplace_back(parameters, group, [&](std::size_t i, array& gradient) {
      return parameter_entry{writable(gradient, *access::of(parameters[i]).origin).data.write()};
    });
    const array squares = allocate(*group.place, dtype::f32, {table.piece_count()});
    const array local_scale = moved_to(*group.place, scale);
    launch(*group.place, gradient_squares_kernel{table.pieces(), local_scale.read().as<float>(),
                                                 squares.write().as<float>()});
    sums.push_back(moved_to(home, sum_to(squares, {})));
  }
  const array squares = filled(home, dtype::f32, {}, 0.0F);
  for (const array& sum : sums) map_into(squares, formula::add, squares, sum);
  array norm = map(formula::sqrt, squares);

  const array factor = map(formula::add, norm, 1e-6F);
  map_into(factor, formula::divide, max_norm, factor);
  map_into(factor, formula::minimum, factor, 1.0F);
  if (scale) map_into(factor, formula::divide, factor, reshaped(scale, {}));
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const array local = moved_to(*groups[i].place, factor);
    launch(*groups[i].place, scale_gradients_kernel{tables[i].pieces(), local.read().as<float>()});
  }
  return norm;
}

}  // namespace berth::detail
