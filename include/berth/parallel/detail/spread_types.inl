// Cutting, joining, copying and summing the parts of spread tensors.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/parallel/spread_types.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/graph.hpp>
#include <berth/tensor/detail/shard_watch.hpp>
#include <berth/tensor/host.hpp>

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

/// The memory of a replicated tensor, which its views share.
class replicas::copy_set {
 public:
  explicit copy_set(const variables& parts) : followed_(parts[0].value.memory->version()) {
    for (const variable& each : parts) arrays_.push_back(each.value);
    lock_followers(true);
  }
  copy_set(const copy_set&) = delete;
  copy_set& operator=(const copy_set&) = delete;
  ~copy_set() { lock_followers(false); }

  /// Whether `parts` are the same view of each copy.
  bool has(const variables& parts) const {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const array &own = parts[i].value, &first = parts[0].value;
      if (own.memory != arrays_[i].memory || own.offset != first.offset ||
          own.strides != first.strides)
        return false;
    }
    return true;
  }

  /// Renews the other copies if the first has been written.
  void follow() {
    const std::scoped_lock lock(mutex_);
    const u64 version = arrays_[0].memory->version();
    if (followed_ == version) return;
    lock_followers(false);
    try {
      for (std::size_t i = 1; i < arrays_.size(); ++i) copy_into(arrays_[i], arrays_[0]);
    } catch (...) {
      lock_followers(true);
      throw;
    }
    lock_followers(true);
    followed_ = version;
  }

 private:
  void lock_followers(bool locked) {
    for (std::size_t i = 1; i < arrays_.size(); ++i) arrays_[i].memory->follower = locked;
  }

  std::vector<array> arrays_;
  std::mutex mutex_;
  u64 followed_;  ///< the version of the first that the others have
};

BERTH_OUT_OF_LINE replicas::replicas(variables parts)
    : parts_(std::move(parts)), copies_(std::make_shared<copy_set>(parts_)) {}

BERTH_OUT_OF_LINE replicas replicas::trainable(variables parts) {
  for (variable& each : parts) each = copied(each.value, each.value.type);
  parts[0] = make_leaf(parts[0].value);
  return replicas(std::move(parts));
}

BERTH_OUT_OF_LINE replicas replicas::returned(variables results,
                                              const std::vector<const replicas*>& arguments,
                                              u64 start) {
  for (std::size_t i = 1; i < results.size(); ++i) {
    require(results[i].value.extents == results[0].value.extents,
            "on_each: the copies have the shapes ", results[0].value.extents, " and ",
            results[i].value.extents, "; name the result's axis with on_each(axis, ...)");
    require(!results[i].origin || !results[i].origin->leaf,
            "on_each: each copy would be a parameter of its own, and the copies would differ; call "
            "trainable on the replicated tensor");
  }
  for (const replicas* each : arguments) {
    if (!each->copies_->has(results)) continue;
    replicas views = *each;
    views.parts_ = std::move(results);
    return views;
  }
  for (variable& each : results) {
    const storage& memory = *each.value.memory;
    if (memory.serial() < start || memory.borrowed() || memory.follower)
      each = as_copy_of(each, copied(each.value, each.value.type));
  }
  return replicas(std::move(results));
}

BERTH_OUT_OF_LINE variable replicas::part(std::size_t index) const {
  require_parts(parts_.size());
  if (index == 0) return parts_[0];
  copies_->follow();
  const bool trained = parts_[0].origin && parts_[0].origin->leaf;
  return trained ? as_copy_of(parts_[0], parts_[index].value) : parts_[index];
}

BERTH_OUT_OF_LINE void require_devices(const variables& parts,
                                       std::initializer_list<device* (*)()> expected) {
  for (std::size_t i = 0; i < parts.size(); ++i) require_device(parts[i], expected.begin()[i]);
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

/// What a part has of the `count` slices of the whole from `first` on.
inline region overlap(const region& part, i64 first, i64 count) {
  const i64 start = std::clamp<i64>(first - part.first, 0, part.count);
  return {part.whole, part.axis, start,
          std::clamp<i64>(first + count - part.first, 0, part.count) - start};
}

BERTH_OUT_OF_LINE shards cut_again(const shards& x, int axis, const std::vector<i64>& sizes) {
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
    all.push_back(section.axis == x.axis ? cut_again(slice, x.axis, {}) : slice);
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
  const shards source = alike ? from : cut_again(from, to.axis, to.sizes());
  for (std::size_t i = 0; i < to.parts.size(); ++i) transfer_into(source.parts[i], to.parts[i]);
}

inline constexpr const char* no_value = "tensor without a value";

/// " on cpu<0> (cpu:0), cpu<1> (cpu:1)"
inline std::string on_devices(const place_list& places) {
  std::string out;
  for (const device* each : places) out += text(out.empty() ? " on " : ", ", each->name());
  return out;
}

BERTH_OUT_OF_LINE std::string printed_shards(const shards& x, const std::ios_base& format) {
  if (x.parts.empty()) return no_value;
  std::vector<array> values;
  values.reserve(x.parts.size());
  for (const variable& each : x.parts) values.push_back(each.value);
  return text(values[0].type, " ", x.whole(), " sharded along axis ", x.axis,
              on_devices(places_in(x.parts)), "\n", printed_elements(values, x.axis, format));
}

BERTH_OUT_OF_LINE std::string printed_replicas(const replicas& x, const std::ios_base& format) {
  if (!x.has_value()) return no_value;
  const array& first = x.stored()[0].value;
  return text(first.type, " ", first.extents, " replicated", on_devices(places_in(x.stored())),
              "\n", printed_elements({first}, 0, format));
}

BERTH_OUT_OF_LINE std::string printed_terms(const variables& terms, const std::ios_base& format) {
  if (terms.empty()) return no_value;
  const array sum = sum_of_parts(terms[0].value.place(), terms).value;
  return text(sum.type, " ", sum.extents, " partial", on_devices(places_in(terms)), "\n",
              printed_elements({sum}, 0, format));
}

BERTH_OUT_OF_LINE std::string printed_weights(const std::vector<weight_data>& parts, int axis,
                                              const std::ios_base& format) {
  if (parts.empty()) return no_value;
  variables plain;
  std::vector<shape> extents;
  place_list places;
  for (const weight_data& each : parts) {
    plain.push_back(each.plain);
    extents.push_back(each.extents());
    places.push_back(&each.place());
  }
  if (!parts[0].packed) return printed_shards({std::move(plain), axis}, format);
  return text(parts[0].packed->format, " ", joined_shape(extents, axis), " sharded along axis ",
              axis, on_devices(places));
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

BERTH_OUT_OF_LINE variable call_on_shard(const std::function<variable()>& f, std::size_t index,
                                         const std::vector<sharded_argument>& arguments,
                                         bool keeps_axis) {
  shard_watch watch;
  for (const auto& [parts, axis] : arguments) {
    if (parts[index]) watch.mark(parts[index].value, axis);
  }
  variable result = f();
  if (!keeps_axis) return result;
  require(!watch.is_partial_sum(result.value),
          "on_each: the function contracts or reduces the sharded axis, so its results are the "
          "terms of a sum; add them up with sum_of_each, or name the result's axis with "
          "on_each(axis, ...)");
  const int before = arguments[0].axis_from_end;
  const int after = watch.axis_of(result.value).value_or(before);
  require(after == before, "on_each: the function moves the sharded axis from ", before, " to ",
          after, "; name the result's axis with on_each(axis, ...)");
  return result;
}

BERTH_OUT_OF_LINE shards cut_as_before(variables results, int axis_from_end,
                                       const std::vector<i64>& sizes) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const shape& got = results[i].value.extents;
    require(got.rank() >= -axis_from_end && got[axis_from_end] == sizes[i],
            "on_each: a part of size ", sizes[i], " has given the shape ", got,
            "; name the result's axis with on_each(axis, ...), or add the results up with "
            "sum_of_each. To cut a fused tensor into its sections, call split on the whole");
  }
  return {std::move(results), axis_from_end};
}

}  // namespace berth::detail
