// ZeRO-1: optimizer state sharded over the ranks. Every rank has all weights and gradients, updates
// its own slice of each parameter, and then receives the other ranks' slices.
#pragma once

#include <berth/optim/detail/optimizer.hpp>
#include <berth/optim/detail/table.hpp>
#include <berth/train/detail/ranks.hpp>

namespace berth::detail {

inline region slice_for(const shape& whole, int rank, int ranks) {
  const i64 count = whole.elements(), each = elements_per_rank(count, ranks);
  const i64 first = smaller(rank * each, count);
  return {whole, region::flat, first, smaller(each, count - first)};
}

inline array slice_of(const array& x, const region& own) {
  return sliced(reshaped(x, {x.elements()}), 0, own.first, own.count);
}

/// Leaf tensors that view this rank's slice of each parameter. A matrix's slice keeps two axes,
/// because `decay_only_matrices` tests that. Every rank keeps all of a shard over devices.
inline parameter_list own_slices(const parameter_list& parameters, const rank_group& ranks) {
  std::map<const node*, variable> made;
  parameter_list slices;
  for (const parameter& each : parameters) {
    const variable& whole = access::of(each);
    variable& slice = made[whole.origin.get()];
    if (!slice && whole.origin->part) {
      slice = make_leaf(whole.value);
      slice.origin->part = whole.origin->part;
    } else if (!slice) {
      const region own = slice_for(each.shape(), ranks.rank(), ranks.size());
      const array values = slice_of(whole.value, own);
      slice = make_leaf(each.shape().rank() < 2 ? values : reshaped(values, {1, own.count}));
      slice.origin->part = std::make_shared<leaf_part>(leaf_part{own, slice.origin->order});
    }
    slices.push_back(access::typed<parameter>(each.name(), slice));
  }
  return slices;
}

/// The slices' gradients become views of the parameters'.
inline void lend_gradients(const parameter_list& parameters, const parameter_list& slices) {
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const array& whole = access::of(parameters[i]).origin->gradient;
    node& slice = *access::of(slices[i]).origin;
    const bool cut = whole && slice.part->axis == region::flat;
    slice.gradient = cut ? reshaped(slice_of(whole, *slice.part), slice.extents) : whole;
  }
}

/// Each rank sends its slices to the others, in place. Does not wait.
inline void share_slices(const parameter_list& parameters) {
  constexpr std::size_t most_blocks = 128;
  for (const device_parameters& group : group_by_device(parameters)) {
    const rank_group ranks = ranks_of(*group.place);
    for (std::size_t next = 0; next < group.members.size();) {
      std::vector<array> weights;
      const auto weight = [&] { return access::of(parameters[group.members[next]]).value; };
      for (; next < group.members.size() && weights.size() < most_blocks &&
             (weights.empty() || weight().type == weights[0].type);
           ++next)
        weights.push_back(weight());
      std::vector<view> data;
      data.reserve(weights.size());
      for (const array& each : weights) data.push_back(each.write());
      event done;
      for (int root = 0; root < ranks.size(); ++root) {
        collective call{.kind = collective_kind::broadcast,
                        .type = weights[0].type,
                        .root = root,
                        .deadline = ranks.deadline};
        for (std::size_t i = 0; i < weights.size(); ++i) {
          const region own = slice_for(weights[i].extents, root, ranks.size());
          void* first = (data[i] + own.first).data;
          if (own.count > 0) call.blocks.push_back({first, first, own.count});
        }
        done = ranks.link->start(std::move(call));
      }
      // Weights may be views of one matrix, which kernels read through another of its views.
      group.place->wait(stream_kind::compute, done);
    }
  }
}

/// All-gathers one tensor of the optimizer's state.
inline array gathered_slices(const state_entry& entry) {
  const region& own = *entry.part;
  device& place = entry.values.place();
  const rank_group ranks = ranks_of(place);
  const array padded =
      filled(place, entry.values.type, {elements_per_rank(own.whole.elements(), ranks.size())}, 0);
  assign(sliced(padded, 0, 0, own.count), reshaped(entry.values, {own.count}));
  const array all = ranks.run({.kind = collective_kind::all_gather}, padded);
  return reshaped(slice_of(all, {own.whole, region::flat, 0, own.whole.elements()}), own.whole);
}

}  // namespace berth::detail
