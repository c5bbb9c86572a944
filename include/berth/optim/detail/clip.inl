// Each device sums its squared gradients, and scales them by the global factor.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/optim/clip.hpp>
#include <berth/optim/detail/table.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array clip_gradients(device& home, const parameter_list& parameters,
                                       float max_norm, const array& scale,
                                       const std::function<array(const array&)>& over_ranks) {
  require(max_norm > 0, "clip_grad_norm: max_norm ", max_norm,
          " is not positive; pass infinity to leave the gradients unclipped");
  require(!scale || scale.elements() == 1, "clip_grad_norm: the loss scale has shape ",
          scale.extents, ", not one element");
  const auto is_shard = [&](std::size_t i) {
    return is_rank_shard(*access::of(parameters[i]).origin);
  };
  // The ranks' shards come first, so that their sum can be completed before the rest is added.
  std::vector<device_parameters> groups;
  std::size_t sharded = 0;
  for (const bool shards : {true, false}) {
    for (device_parameters& group : group_by_device(parameters)) {
      std::erase_if(group.members, [&](std::size_t i) { return is_shard(i) != shards; });
      if (!group.members.empty()) groups.push_back(std::move(group));
    }
    if (shards) sharded = groups.size();
  }
  require(sharded == 0 || over_ranks != nullptr,
          "clip_grad_norm: the parameters are sharded over the ranks; take the step with "
          "training_step or training_job");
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
  array squares = filled(home, dtype::f32, {}, 0.0F);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    map_into(squares, formula::add, squares, sums[i]);
    if (i + 1 == sharded) squares = over_ranks(squares);
  }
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
