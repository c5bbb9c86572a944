// Parameter types for axes. Since bool and int convert to each other, plain types would let `sum(x,
// keep_axis)` sum along axis 1, and `sum(x, 0, 1)` along axis 0 only.
#pragma once

#include <berth/base/detail/shapes.hpp>

#include <initializer_list>
#include <type_traits>
#include <vector>

namespace berth::detail {

// Never defined: their names appear in compiler errors.
struct keep_axis_is_not_an_axis_so_name_the_axis_first;
struct this_argument_is_keep_axis_so_put_several_axes_in_braces;

template <class N>
concept AxisNumber =
    std::convertible_to<N, int> && !std::same_as<N, bool> && !std::is_floating_point_v<N>;

/// One axis. A negative one counts from the end.
class one_axis {
 public:
  template <AxisNumber N>
  one_axis(N number) : number_(static_cast<int>(number)) {}

  template <std::same_as<bool> Flag, class Fix = keep_axis_is_not_an_axis_so_name_the_axis_first>
  one_axis(Flag) = delete;

  int number() const { return number_; }

 private:
  int number_;
};

/// A set of axes, as a bit mask.
struct axis_set {
  bool has(int axis) const { return (bits >> axis & 1U) != 0; }

  unsigned bits = 0;
};

/// One axis, or a list of them. An empty list means all axes.
class some_axes {
 public:
  some_axes() = default;
  some_axes(std::vector<int> numbers) : numbers_(std::move(numbers)) {}

  some_axes(std::initializer_list<one_axis> list) {
    for (const one_axis axis : list) numbers_.push_back(axis.number());
  }

  template <AxisNumber N>
  some_axes(N number) : numbers_{static_cast<int>(number)} {}

  template <std::same_as<bool> Flag, class Fix = keep_axis_is_not_an_axis_so_name_the_axis_first>
  some_axes(Flag) = delete;

  bool all() const { return numbers_.empty(); }

  /// The axes as a set. Throws if one is out of range for `extents`, or repeated.
  axis_set in(const char* operation, const shape& extents) const {
    axis_set chosen{all() ? (1U << extents.rank()) - 1 : 0U};
    for (const int number : numbers_) {
      const int axis = axis_of(operation, extents, number);
      require(!chosen.has(axis), operation, ": axis ", axis, " of the shape ", extents,
              " is named twice");
      chosen.bits |= 1U << axis;
    }
    return chosen;
  }

 private:
  std::vector<int> numbers_;
};

/// `keep_axis`, or any other bool.
class keep_flag {
 public:
  keep_flag() = default;

  template <std::convertible_to<bool> Flag>
    requires(!std::is_arithmetic_v<Flag> || std::same_as<Flag, bool>)
  keep_flag(const Flag& keep) : keep_(keep) {}

  template <class N, class Fix = this_argument_is_keep_axis_so_put_several_axes_in_braces>
    requires(std::is_arithmetic_v<N> && !std::same_as<N, bool>)
  keep_flag(N) = delete;

  explicit operator bool() const { return keep_; }

 private:
  bool keep_ = false;
};

/// `extents` without the `dropped` axes.
inline shape without(const shape& extents, axis_set dropped) {
  shape rest;
  for (int axis = 0; axis < extents.rank(); ++axis) {
    if (!dropped.has(axis)) rest.push_back(extents[axis]);
  }
  return rest;
}

}  // namespace berth::detail
