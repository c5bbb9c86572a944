// Sharding, gathering, reducing and overwriting the parts of distributed tensors.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/detail/spread_parts.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE place_list places_in(const variables& parts) {
  place_list all;
  for (const variable& each : parts) all.push_back(&each.value.place());
  return all;
}

BERTH_OUT_OF_LINE void require_parts(std::size_t count) {
  require(count > 0,
          "this distributed tensor has no value; it is default-constructed or was moved from");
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

BERTH_OUT_OF_LINE void require_devices(const variables& parts,
                                       std::initializer_list<device* (*)()> expected) {
  for (std::size_t i = 0; i < parts.size(); ++i) require_device(parts[i], expected.begin()[i]);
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
BERTH_LAZY inline variable region_on(device& target, const variable& x, const region& own) {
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

BERTH_OUT_OF_LINE shards shard_from(const place_list& targets, const variables& sources, int axis,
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

/// The overlap of a shard with the `count` slices from `first` on, relative to the shard.
inline region overlap(const region& part, i64 first, i64 count) {
  const i64 start = std::clamp<i64>(first - part.first, 0, part.count);
  return {part.whole, part.axis, start,
          std::clamp<i64>(first + count - part.first, 0, part.count) - start};
}

BERTH_OUT_OF_LINE shards reshard(const shards& x, int axis, const std::vector<i64>& sizes) {
  const shape whole = x.whole();
  const auto before = regions_of("shard", whole, x.axis, x.parts.size(), x.sizes());
  variables parts;
  for (const region& own : regions_of("shard", whole, axis, x.parts.size(), sizes)) {
    device& target = x.parts[parts.size()].value.place();
    variables pieces;
    for (const region& old : before) {
      const region piece = own.axis == old.axis ? overlap(old, own.first, own.count) : own;
      pieces.push_back(region_on(target, x.parts[pieces.size()], piece));
    }
    parts.push_back(joined_parts(target, {std::move(pieces), x.axis}));
  }
  return {std::move(parts), axis};
}

BERTH_OUT_OF_LINE std::vector<shards> split_shards(const shards& x, int axis,
                                                   const std::vector<i64>& sizes) {
  const auto cuts = regions_of("split", x.whole(), x.axis, x.parts.size(), x.sizes());
  std::vector<shards> all;
  for (const region& section : regions_of("split", x.whole(), axis, sizes.size(), sizes)) {
    variables pieces;
    for (const region& own : cuts) {
      const region piece =
          section.axis == x.axis ? overlap(own, section.first, section.count) : section;
      pieces.push_back(slice_variable(x.parts[pieces.size()], piece.axis, piece.first,
                                      piece.first + piece.count));
    }
    const shards slice(std::move(pieces), x.axis);
    all.push_back(section.axis == x.axis ? reshard(slice, x.axis, {}) : slice);
  }
  return all;
}

BERTH_OUT_OF_LINE shards dropout_shards(shards x, float probability, u64 seed) {
  const shape whole = x.whole(), rows = leading(whole);
  auto part = x.parts.begin();
  for (const region& own : regions_of("dropout", whole, x.axis, x.parts.size(), x.sizes())) {
    dropout_mask mask{probability, seed};
    if (own.axis == whole.rank() - 1) {
      mask.first_column = own.first;
    } else {
      const array numbers = counting_array(part->value.place(), dtype::i64, rows.elements());
      mask.keys = sliced(reshaped(numbers, rows), own.axis, own.first, own.count);
    }
    *part = dropout_variable(*part, mask);
    ++part;
  }
  return x;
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

inline void require_same_whole(const shape& from, const shape& to) {
  require(from == to, "transfer: the source has shape ", from, ", but the destination has ", to);
}

BERTH_OUT_OF_LINE void write_shards(const variable& from, const shards& to) {
  require_same_whole(from.value.extents, to.whole());
  auto part = to.parts.begin();
  for (const region& own : regions_of("transfer", to.whole(), to.axis, to.parts.size(), to.sizes()))
    transfer_into(slice_variable(from, own.axis, own.first, own.first + own.count), *part++);
}

BERTH_OUT_OF_LINE void write_shards(const shards& from, const shards& to) {
  require_same_whole(from.whole(), to.whole());
  const bool alike = from.axis == to.axis && from.sizes() == to.sizes();
  const shards source = alike ? from : reshard(from, to.axis, to.sizes());
  for (std::size_t i = 0; i < to.parts.size(); ++i) transfer_into(source.parts[i], to.parts[i]);
}

BERTH_OUT_OF_LINE variables checked_terms(variables terms) {
  for (const variable& each : terms) {
    require(each.value.extents == terms[0].value.extents, "partial: the terms have the shapes ",
            terms[0].value.extents, " and ", each.value.extents, ", not one shape");
  }
  return terms;
}

}  // namespace berth::detail
