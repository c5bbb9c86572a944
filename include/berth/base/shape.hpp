// The extents of a tensor.
#pragma once

#include <berth/base/error.hpp>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <string>

namespace berth {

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

  template <class Traits>
  friend std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out,
                                                      const shape& extents) {
    return out << to_string(extents);
  }

 private:
  std::size_t position(int axis) const {
    if (axis < -rank_ || axis >= rank_) detail::fail("shape: ", *this, " has no axis ", axis);
    return static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis);
  }

  std::array<std::int64_t, max_rank> extents_{};
  int rank_ = 0;
};

}  // namespace berth
