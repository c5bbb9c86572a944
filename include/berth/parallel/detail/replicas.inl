// The copies of a replicated tensor, and how they are refreshed from the first.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/ops/layout.hpp>
#include <berth/parallel/detail/replicas.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// `value` is a copy of `x`. Many gradients are added up, so they arrive as floats.
BERTH_LAZY inline variable as_copy_of(const variable& x, const array& value) {
  return record("replicate", value, {x.origin},
                [source = &x.value.place()](const array& gradient, gradient_sink& inputs) {
                  const array arrived = moved_to(*source, gradient);
                  const gradient_buffer sum = inputs.float_buffer(0);
                  map_into(sum.data, formula::add, arrived,
                           sum.accumulate ? operand(sum.data) : 0.0F);
                });
}

/// The memory of a replicated tensor, which its views share.
class replicas::copy_set {
 public:
  BERTH_LAZY explicit copy_set(const variables& parts)
      : followed_(parts[0].value.memory->version()) {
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

  /// Refreshes the other copies if the first has been written.
  void refresh() {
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
  copies_->refresh();
  const bool trained = parts_[0].origin && parts_[0].origin->leaf;
  return trained ? as_copy_of(parts_[0], parts_[index].value) : parts_[index];
}

BERTH_OUT_OF_LINE variables replicas::parts() const {
  variables all{part(0)};
  while (all.size() < parts_.size()) all.push_back(part(all.size()));
  return all;
}

/// Copies even on the device of `x`, or a later write to `x` would reach only one replica.
BERTH_OUT_OF_LINE variables copies_on(const place_list& targets, const variable& x) {
  variables all;
  for (device* target : targets) {
    const array copy = allocate(*target, x.value.type, x.value.extents);
    copy_into(copy, x.value);
    all.push_back(as_copy_of(x, copy));
  }
  return all;
}

/// A large sum is a reduce-scatter and an all-gather. All copies get the same
/// bits.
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

}  // namespace berth::detail
