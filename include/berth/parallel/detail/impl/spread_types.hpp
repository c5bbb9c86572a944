// Cutting, joining, copying and summing the parts of spread tensors.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/ops/layout.hpp>
#include <berth/parallel/spread_types.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

inline place_list places_in(const variables& parts) {
  place_list all;
  for (const variable& each : parts) all.push_back(&each.value.place());
  return all;
}

/// `value` is a copy of `x`. Many gradients are added up, so they arrive as floats.
inline variable as_copy_of(const variable& x, const array& value) {
  return record("replicate", value, {x.origin},
                [source = &x.value.place()](const array& gradient, gradient_sink& inputs) {
                  const array arrived = moved_to(*source, gradient);
                  const gradient_buffer sum = inputs.float_buffer(0);
                  map_into(sum.data, formula::add, arrived,
                           sum.accumulate ? operand(sum.data) : 0.0F);
                });
}

BERTH_OUT_OF_LINE void require_parts(std::size_t count) {
  require(count > 0,
          "this spread tensor has no value; it is default-constructed or was moved from");
}

BERTH_OUT_OF_LINE shape joined_shape(const std::vector<shape>& parts, int axis) {
  shape whole = parts[0];
  whole[axis] = 0;
  for (const shape& part : parts) {
    shape expected = whole;
    if (part.rank() == whole.rank()) expected[axis] = part[axis];
    require(part == expected, "sharded: the parts have the shapes ", parts[0], " and ", part,
            ", but may differ only along axis ", axis);
    whole[axis] += part[axis];
  }
  return whole;
}

BERTH_OUT_OF_LINE shards::shards(variables given, int along)
    : parts(std::move(given)), axis(axis_of("sharded", parts[0].value.extents, along)) {
  whole();
}

BERTH_OUT_OF_LINE shape shards::whole() const {
  require_parts(parts.size());
  std::vector<shape> all;
  for (const variable& each : parts) all.push_back(each.value.extents);
  return joined_shape(all, axis);
}

BERTH_OUT_OF_LINE std::vector<i64> shards::sizes() const {
  std::vector<i64> all;
  for (const variable& each : parts) all.push_back(each.value.extents[axis]);
  return all;
}

BERTH_OUT_OF_LINE replicas replicas::trainable(variables parts) {
  for (variable& each : parts) each = copied(each.value, each.value.type);
  parts[0] = make_leaf(parts[0].value);
  replicas out(std::move(parts));
  out.followed_ = std::make_shared<u64>(out.parts_[0].value.memory->version());
  return out;
}

BERTH_OUT_OF_LINE variable replicas::part(std::size_t index) const {
  require_parts(parts_.size());
  if (!followed_ || index == 0) return parts_[index];
  const array& leaf = parts_[0].value;
  if (*followed_ != leaf.memory->version()) {
    for (std::size_t i = 1; i < parts_.size(); ++i) copy_into(parts_[i].value, leaf);
    *followed_ = leaf.memory->version();
  }
  return as_copy_of(parts_[0], parts_[index].value);
}

BERTH_OUT_OF_LINE variables replicas::parts() const {
  variables all{part(0)};
  while (all.size() < parts_.size()) all.push_back(part(all.size()));
  return all;
}

/// Also on the device of `x`, or a later write to `x` would reach one copy and not the others.
BERTH_OUT_OF_LINE variables copies_on(const place_list& targets, const variable& x) {
  variables all;
  for (device* target : targets) {
    const array copy = allocate(*target, x.value.type, x.value.extents);
    copy_into(copy, x.value);
    all.push_back(as_copy_of(x, copy));
  }
  return all;
}

BERTH_OUT_OF_LINE variable sum_of_parts(device& target, const variables& terms) {
  const dtype type = terms[0].value.type;
  std::vector<std::shared_ptr<node>> origins;
  array sum;
  for (const variable& each : terms) {
    origins.push_back(each.origin);
    const array arrived = moved_to(target, each.value);
    if (sum)
      map_into(sum, formula::add, sum, arrived);
    else
      sum = copied(arrived, is_floating(type) ? dtype::f32 : type);
  }
  return record("sum_on", as_type(sum, type), std::move(origins),
                [sources = places_in(terms)](const array& gradient, gradient_sink& inputs) {
                  for (std::size_t i = 0; i < sources.size(); ++i) {
                    if (inputs.wants(i)) inputs.add(i, moved_to(*sources[i], gradient));
                  }
                });
}

BERTH_OUT_OF_LINE variable joined_parts(device& target, const shards& x) {
  const array whole = allocate(target, x.parts[0].value.type, x.whole());
  const auto regions = regions_of("join_on", whole.extents, x.axis, x.parts.size(), x.sizes());
  std::vector<std::shared_ptr<node>> origins;
  for (const region& own : regions) {
    const variable& part = x.parts[origins.size()];
    copy_into(sliced(whole, own.axis, own.first, own.count), part.value);
    origins.push_back(part.origin);
  }
  return record(
      "join_on", whole, std::move(origins),
      [regions, sources = places_in(x.parts)](const array& gradient, gradient_sink& inputs) {
        for (std::size_t i = 0; i < sources.size(); ++i) {
          const region& own = regions[i];
          if (inputs.wants(i))
            inputs.add(i, moved_to(*sources[i], sliced(gradient, own.axis, own.first, own.count)));
        }
      });
}

/// A copy even on the same device, so that a part does not keep the whole alive.
inline variable region_on(device& target, const variable& x, const region& own) {
  const array view = sliced(x.value, own.axis, own.first, own.count);
  return record(
      "shard", &target == &view.place() ? copied(view, view.type) : moved_to(target, view),
      {x.origin}, [own, source = &view.place()](const array& gradient, gradient_sink& inputs) {
        const gradient_buffer sum = inputs.buffer(0);
        if (!sum.accumulate) map_into(sum.data, formula::copy, 0.0F);
        const array part = sliced(sum.data, own.axis, own.first, own.count);
        map_into(part, formula::add, part, moved_to(*source, gradient));
      });
}

BERTH_OUT_OF_LINE shards cut_from(const place_list& targets, const variables& sources, int axis,
                                  const std::vector<i64>& sizes) {
  variables parts;
  for (const region& own :
       regions_of("shard", sources[0].value.extents, axis, targets.size(), sizes))
    parts.push_back(region_on(*targets[parts.size()], sources[parts.size()], own));
  return {std::move(parts), axis};
}

BERTH_OUT_OF_LINE variables copies_of_whole(const shards& x) {
  variables all;
  for (device* target : places_in(x.parts)) all.push_back(joined_parts(*target, x));
  return all;
}

BERTH_OUT_OF_LINE shards shards_of_sum(const variables& terms, int axis,
                                       const std::vector<i64>& sizes) {
  variables parts;
  for (const region& own : regions_of("shard", terms[0].value.extents, axis, terms.size(), sizes)) {
    device& target = terms[parts.size()].value.place();
    variables pieces;
    for (const variable& each : terms) pieces.push_back(region_on(target, each, own));
    parts.push_back(sum_of_parts(target, pieces));
  }
  return {std::move(parts), axis};
}

/// Every device adds up a share of a large sum. Either way, all copies have the same bits.
BERTH_OUT_OF_LINE variables copies_of_sum(const variables& terms) {
  const array& first = terms[0].value;
  if (first.elements() < 1 << 16)
    return copies_on(places_in(terms), sum_of_parts(first.place(), terms));
  variables flat;
  for (const variable& each : terms) flat.push_back(reshape_variable(each, {first.elements()}));
  variables all = copies_of_whole(shards_of_sum(flat, 0, {}));
  for (variable& each : all) each = reshape_variable(each, first.extents);
  return all;
}

BERTH_OUT_OF_LINE shards cut_again(const shards& x, int axis, const std::vector<i64>& sizes) {
  const shape whole = x.whole();
  const auto before = regions_of("shard", whole, x.axis, x.parts.size(), x.sizes());
  variables parts;
  for (const region& own : regions_of("shard", whole, axis, x.parts.size(), sizes)) {
    device& target = x.parts[parts.size()].value.place();
    variables pieces;
    for (const region& old : before) {
      region piece = own;
      if (own.axis == old.axis) {
        piece.first = std::clamp<i64>(own.first - old.first, 0, old.count);
        piece.count =
            std::clamp<i64>(own.first + own.count - old.first, 0, old.count) - piece.first;
      }
      pieces.push_back(region_on(target, x.parts[pieces.size()], piece));
    }
    parts.push_back(joined_parts(target, {std::move(pieces), x.axis}));
  }
  return {std::move(parts), axis};
}

BERTH_OUT_OF_LINE variables first_and_zeros(variables equal) {
  for (std::size_t i = 1; i < equal.size(); ++i)
    equal[i] = filled(equal[i].value.place(), equal[i].value.type, equal[i].value.extents, 0);
  return equal;
}

BERTH_OUT_OF_LINE variables padded_parts(const shards& x) {
  variables all;
  for (const region& own : regions_of("as_partial", x.whole(), x.axis, x.parts.size(), x.sizes()))
    all.push_back(pad_variable(x.parts[all.size()], own.axis, own.first,
                               own.whole[own.axis] - own.first - own.count, 0));
  return all;
}

BERTH_OUT_OF_LINE shards trainable_shards(shards x) {
  for (variable& each : x.parts) each = make_leaf(each.value);
  return x;
}

BERTH_OUT_OF_LINE variables checked_terms(variables terms) {
  for (const variable& each : terms) {
    require(each.value.extents == terms[0].value.extents, "partial: the terms have the shapes ",
            terms[0].value.extents, " and ", each.value.extents, ", not one shape");
  }
  return terms;
}

BERTH_OUT_OF_LINE void require_same_cut(const std::vector<std::pair<int, std::vector<i64>>>& cuts) {
  for (const auto& [axis, sizes] : cuts) {
    require(axis == cuts[0].first, "on_each: the arguments are cut along the axes ", cuts[0].first,
            " and ", axis, ", counted from the end; shard one again");
    require(
        sizes == cuts[0].second,
        "on_each: the arguments' parts differ in size; shard one again with the other's sizes()");
  }
}

BERTH_OUT_OF_LINE shards cut_as_before(variables results, int axis_from_end,
                                       const std::vector<i64>& sizes) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const shape& got = results[i].value.extents;
    require(got.rank() >= -axis_from_end && got[axis_from_end] == sizes[i],
            "on_each: a part of size ", sizes[i], " has given the shape ", got,
            "; name the result's axis with on_each(axis, ...), or add "
            "the results up with sum_of_each");
  }
  return {std::move(results), axis_from_end};
}

}  // namespace berth::detail
