// ZeRO-1: optimizer state sharded over the ranks. The gradients are reduce-scattered, each rank
// updates its own slice of each parameter, and the slices are all-gathered.
#pragma once

#include <berth/optim/detail/optimizer.hpp>
#include <berth/optim/detail/table.hpp>
#include <berth/train/detail/ranks.hpp>

namespace berth::detail {

/// Leaf tensors that view this rank's slice of each parameter. One that is a shard already, over
/// ranks or over devices, stays as it is.
inline parameter_list own_slices(const parameter_list& parameters, const rank_group& ranks) {
  std::map<const node*, variable> made;
  parameter_list slices;
  for (const parameter& each : parameters) {
    const variable& whole = access::of(each);
    variable& slice = made[whole.origin.get()];
    if (!slice) {
      const region own = slice_for(each.shape(), ranks.rank(), ranks.size());
      slice = whole.origin->part ? whole : shard_leaf(slice_of(whole.value, own), own);
    }
    slices.push_back(access::typed<parameter>(each.name(), slice));
  }
  return slices;
}

/// Moves the reduce-scattered gradients from the parameters to their slices.
inline void hand_over_gradients(const parameter_list& parameters, const parameter_list& slices) {
  for (std::size_t i = 0; i < slices.size(); ++i) {
    node &whole = *access::of(parameters[i]).origin, &slice = *access::of(slices[i]).origin;
    if (whole.part || !whole.gradient) continue;
    slice.gradient =
        reshaped(slice_of(std::exchange(whole.gradient, {}), *slice.part), slice.extents);
  }
}

/// All-gathers the slices of the parameters that every rank has whole. Does not wait.
inline void share_slices(const parameter_list& parameters) {
  constexpr std::size_t most_blocks = 128;
  for (const device_parameters& group : group_by_device(parameters)) {
    std::vector<array> weights;
    for (const std::size_t i : group.members) {
      const variable& next = access::of(parameters[i]);
      if (next.origin->part) continue;
      if (weights.size() == most_blocks || (!weights.empty() && next.value.type != weights[0].type))
        gather_in_place(std::exchange(weights, {}));
      weights.push_back(next.value);
    }
    if (!weights.empty()) gather_in_place(weights);
  }
}

/// All-gathers one tensor of a checkpoint.
inline array gathered_slices(const state_entry& entry) {
  const region& own = *entry.part;
  device& place = entry.values.place();
  const rank_group ranks = ranks_of(place);
  const array padded =
      filled(place, entry.type(), {elements_per_rank(own.whole.elements(), ranks.size())}, 0);
  assign(sliced(padded, 0, 0, own.count), reshaped(entry.read(), {own.count}));
  const array all = ranks.run({.kind = collective_kind::all_gather}, padded);
  return reshaped(slice_of(all, {own.whole, region::flat, 0, own.whole.elements()}), own.whole);
}

}  // namespace berth::detail
