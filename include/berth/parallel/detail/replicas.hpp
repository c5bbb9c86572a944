// A replicated tensor with its types erased.
#pragma once

#include <berth/parallel/detail/spread_parts.hpp>

namespace berth::detail {

/// Equal values on several devices. Each has a gradient of its own, and the value's is their sum.
///
/// Only the first copy is writable. The others are refreshed from it at their next use. If the
/// first is a leaf, it gets the gradients of all.
class replicas {
 public:
  replicas() = default;

  /// `parts` have memory that no other `replicas` has.
  BERTH_LAZY explicit replicas(variables parts);

  /// New copies, of which the first is a leaf.
  BERTH_LAZY static replicas trainable(variables parts);

  /// The results of a function on each device's parts of `arguments`. A view of an argument stays
  /// tied to it, and any other memory from before the moment `start` is copied.
  BERTH_LAZY static replicas returned(variables results,
                                      const std::vector<const replicas*>& arguments, u64 start);

  bool has_value() const { return !parts_.empty(); }
  BERTH_LAZY variable part(std::size_t index) const;
  BERTH_LAZY variables parts() const;

  /// The copies without refreshing, so perhaps stale.
  const variables& stored() const { return parts_; }

 private:
  class copy_set;

  variables parts_;
  std::shared_ptr<copy_set> copies_;  ///< of which the parts are views
};

/// A differentiable copy of `x` on each target.
BERTH_LAZY variables copies_on(const place_list& targets, const variable& x);

/// An all-reduce of `terms`. Differentiable.
BERTH_LAZY variables copies_of_sum(const variables& terms);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/replicas.inl>
#endif
