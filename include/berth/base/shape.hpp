// The extents of a tensor.
#pragma once

#include <berth/base/error.hpp>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <string>

namespace berth {
namespace detail {

/// Times 8 bytes, it still fits an offset.
inline constexpr i64 max_elements = i64{1} << 59;

}  // namespace detail

/// Up to six extents, outermost first. `{}` is a scalar's shape.
class shape {
 public:
  static constexpr int max_rank = 6;

  shape() = default;

  template <std::integral... Extents>
    requires(sizeof...(Extents) <= max_rank)
  shape(Extents... extents)
      : extents_{static_cast<std::int64_t>(extents)...}, rank_(sizeof...(Extents)) {}

  int rank() const { return rank_; }

  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return extents_[position(axis)]; }
  std::int64_t& operator[](int axis) { return extents_[position(axis)]; }

  const std::int64_t* begin() const { return extents_.data(); }
  const std::int64_t* end() const { return extents_.data() + rank_; }

  void push_back(std::int64_t extent) {
    detail::require(rank_ < max_rank, "shape: a tensor has at most 6 axes");
    extents_[static_cast<std::size_t>(rank_++)] = extent;
  }

  /// The product of the extents. Throws if one is negative or the product is absurd.
  std::int64_t elements() const {
    std::int64_t product = 1;
    bool empty = false;
    for (const std::int64_t extent : *this) {
      detail::require(extent >= 0, "shape: ", *this, " has a negative extent");
      detail::require(extent <= detail::max_elements / product, "shape: ", *this,
                      " has too many elements");
      empty = empty || extent == 0;
      product *= std::max<std::int64_t>(extent, 1);
    }
    return empty ? 0 : product;
  }

  friend bool operator==(const shape& a, const shape& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

  friend std::string to_string(const shape& extents) {
    std::string out;
    for (const std::int64_t extent : extents) out += detail::text(out.empty() ? "" : ", ", extent);
    return detail::text("[", out, "]");
  }

 private:
  std::size_t position(int axis) const {
    if (axis < -rank_ || axis >= rank_) detail::fail("shape: ", *this, " has no axis ", axis);
    return static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis);
  }

  std::array<std::int64_t, max_rank> extents_{};
  int rank_ = 0;
};

namespace detail {

/// The position of `axis`, which may count from the end.
inline int axis_of(const char* operation, const shape& extents, int axis) {
  require(axis >= -extents.rank() && axis < extents.rank(), operation, ": the shape ", extents,
          " has no axis ", axis);
  return axis < 0 ? axis + extents.rank() : axis;
}

/// The axes from `first` up to, but without, `last`.
inline shape axes(const shape& extents, int first, int last) {
  shape out;
  for (int axis = first; axis < last; ++axis) out.push_back(extents[axis]);
  return out;
}

/// All axes but the last.
inline shape leading(const shape& extents) { return axes(extents, 0, extents.rank() - 1); }

/// A shape as [the axes before `axis`, that axis, the axes after it].
inline shape around(const shape& extents, int axis) {
  return {axes(extents, 0, axis).elements(), extents[axis],
          axes(extents, axis + 1, extents.rank()).elements()};
}

inline shape appended(shape extents, const shape& more) {
  for (const i64 extent : more) extents.push_back(extent);
  return extents;
}

inline shape dense_strides(const shape& extents) {
  shape strides = extents;
  i64 step = 1;
  for (int axis = extents.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= std::max<i64>(extents[axis], 1);
  }
  return strides;
}

/// The shape that two operands broadcast to, by NumPy's rule.
inline shape broadcast(const char* operation, const shape& a, const shape& b) {
  shape out = a.rank() >= b.rank() ? a : b;
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    require(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, operation, ": the shapes ", a,
            " and ", b, " do not broadcast");
    out[axis] = a[axis] == 1 ? b[axis] : a[axis];
  }
  return out;
}

}  // namespace detail
}  // namespace berth
