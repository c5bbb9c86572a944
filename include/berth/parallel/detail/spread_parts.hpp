// Tensors spread over devices, with their types erased. The functions are defined in
// impl/spread_types.hpp.
#pragma once

#include <berth/ops/detail/forms.hpp>
#include <berth/tensor/detail/region.hpp>

namespace berth::detail {

using variables = std::vector<variable>;
using place_list = std::vector<device*>;

template <class... D>
place_list places_of() {
  return {&device_for<D>()...};
}

template <class D, class... All>
inline constexpr std::size_t occurrences = (std::size_t{std::is_same_v<D, All>} + ...);

template <class... D>
concept DistinctDevices = sizeof...(D) > 0 && ((Device<D> && occurrences<D, D...> == 1) && ...);

/// Where `D` is in the list.
template <class D, class... All>
constexpr std::size_t position_of() {
  std::size_t before = 0;
  static_cast<void>(((before += std::is_same_v<D, All> ? 0 : 1, std::is_same_v<D, All>) || ...));
  return before;
}

template <class... D>
using first_of = typename first_device<D...>::type;

/// Throws for a spread tensor that is default-constructed or moved from.
void require_parts(std::size_t count);

/// The shape that these parts have when they are joined. Throws if they cannot be.
shape joined_shape(const std::vector<shape>& parts, int axis);

struct shards {
  variables parts;
  int axis = 0;

  shards() = default;
  /// Throws unless the parts differ only along the axis.
  shards(variables given, int along);

  shape whole() const;
  std::vector<i64> sizes() const;
};

/// Equal values on several devices. Each has a gradient of its own, and the value's is their sum.
class replicas {
 public:
  replicas() = default;
  explicit replicas(variables parts) : parts_(std::move(parts)) {}

  /// The first part becomes the only leaf. The others follow it when it has been written.
  static replicas trainable(variables parts);

  bool has_value() const { return !parts_.empty(); }
  variable part(std::size_t index) const;
  variables parts() const;

  /// As they lie, to be overwritten alike.
  const variables& stored() const { return parts_; }

 private:
  variables parts_;
  std::shared_ptr<u64> followed_;  ///< the version of the leaf that the others have
};

// All of these are differentiable.

variables copies_on(const place_list& targets, const variable& x);
variable sum_of_parts(device& target, const variables& terms);
variable joined_parts(device& target, const shards& x);

/// Part i is cut from `sources[i]`, and goes to `targets[i]`.
shards cut_from(const place_list& targets, const variables& sources, int axis,
                const std::vector<i64>& sizes);

variables copies_of_whole(const shards& x);
variables copies_of_sum(const variables& terms);
shards shards_of_sum(const variables& terms, int axis, const std::vector<i64>& sizes);
shards cut_again(const shards& x, int axis, const std::vector<i64>& sizes);

variables first_and_zeros(variables equal);
variables padded_parts(const shards& x);

shards trainable_shards(shards x);

/// Throws unless the parts of a partial sum have one shape.
variables checked_terms(variables terms);

/// Throws unless the arguments of `on_each` are cut alike, with their axes counted from the end.
void require_same_cut(const std::vector<std::pair<int, std::vector<i64>>>& cuts);

/// The results of `on_each`, which must still have the `sizes` of its arguments.
shards cut_as_before(variables results, int axis_from_end, const std::vector<i64>& sizes);

/// Makes the walks through structs stop at a spread tensor.
template <Spread X>
struct transfer_rule<X> {
  template <Device To>
  static rebound<X, To> apply(const X& /*x*/) {
    static_assert(!Spread<X>,
                  "transfer cannot move a spread tensor in a struct; call join_on or sum_on on it");
    std::terminate();
  }
};

}  // namespace berth::detail
