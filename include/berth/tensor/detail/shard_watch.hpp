// Sharding propagation: tracks the sharded axis through the function that `on_each` calls.
//
// Shapes alone cannot distinguish a sharded result from a partial sum whose last extent happens to
// equal the shard's size. Views, element-wise operations, GEMMs and reductions are tracked; other
// results are unknown.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/detail/backend/array.hpp>

#include <map>
#include <optional>

namespace berth::detail {

class shard_watch {
 public:
  /// Null outside `on_each`.
  BERTH_SHARED static shard_watch*& current() {
    thread_local shard_watch* innermost = nullptr;
    return innermost;
  }

  /// Axes count from the end.
  void mark(const array& x, int axis) {
    if (x.elements() > 0) known_[x.memory->serial()] = {x.extents[axis], x.strides[axis]};
  }

  /// The sharded axis of `x`, which may be any view of marked memory.
  std::optional<int> axis_of(const array& x) const {
    const auto found = x ? known_.find(x.memory->serial()) : known_.end();
    if (found == known_.end()) return {};
    std::optional<int> match;
    for (int axis = -x.rank(); axis < 0; ++axis) {
      if (x.extents[axis] != found->second.extent || x.strides[axis] != found->second.stride)
        continue;
      if (match) return {};
      match = axis;
    }
    return match;
  }

  /// Whether `x` comes from contracting or reducing the sharded axis.
  bool is_partial_sum(const array& x) const {
    const auto found = known_.find(x.memory->serial());
    return found != known_.end() && found->second.extent == partial_sum.extent;
  }

  /// For each operand of an element-wise operation.
  void record_map(const array& y, const array& x) {
    if (const auto axis = axis_of(x); axis && y.extents[*axis] == x.extents[*axis])
      mark(y, *axis);
    else if (is_partial_sum(x) && x.extents == y.extents)
      known_.try_emplace(y.memory->serial(), partial_sum);
  }

  /// y = a b. A quantized `b` is absent.
  void record_gemm(const array& y, const array& a, const array& b) {
    const auto left = axis_of(a), right = axis_of(b);
    if (left == -1 || right == -2)
      known_[y.memory->serial()] = partial_sum;
    else if (left || right)
      mark(y, left ? *left : *right);
  }

  /// `y` still has all axes of `x`.
  void record_reduction(const array& y, const array& x) {
    const auto axis = axis_of(x);
    if (!axis) return;
    if (y.extents[*axis] == x.extents[*axis])
      mark(y, *axis);
    else
      known_[y.memory->serial()] = partial_sum;
  }

 private:
  struct cut {
    i64 extent, stride;
  };
  static constexpr cut partial_sum{-1, 0};

  std::map<u64, cut> known_;  ///< by the storage's serial number
  scoped_value<shard_watch*> scope_{current(), this};
};

}  // namespace berth::detail
