// Tensors spread over devices, with their types erased. The functions are defined in
// spread_types.inl.
#pragma once

#include <berth/ops/detail/forms.hpp>
#include <berth/quant/quantized.hpp>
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
///
/// Only the first copy can be written. The others refuse, and follow it at their next use. If the
/// first is a leaf, it gets the gradients of all.
class replicas {
 public:
  replicas() = default;

  /// `parts` have memory that no other `replicas` has.
  explicit replicas(variables parts);

  /// New copies, of which the first is a leaf.
  static replicas trainable(variables parts);

  /// What a function has returned for each device's parts of the `arguments`, since the moment
  /// `start`. A view of an argument follows that argument, and any other older memory is copied.
  static replicas returned(variables results, const std::vector<const replicas*>& arguments,
                           u64 start);

  bool has_value() const { return !parts_.empty(); }
  variable part(std::size_t index) const;
  variables parts() const;

  /// As they lie, and perhaps behind the first.
  const variables& stored() const { return parts_; }

 private:
  class copy_set;

  variables parts_;
  std::shared_ptr<copy_set> copies_;  ///< of which the parts are views
};

/// Throws unless each part is on its device.
void require_devices(const variables& parts, std::initializer_list<device* (*)()> expected);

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

/// Consecutive slices of the whole along `axis`. Slices of the sharded axis are cut evenly again.
std::vector<shards> split_shards(const shards& x, int axis, const std::vector<i64>& sizes);

/// With each part's share of the mask that the whole tensor would get.
shards dropout_shards(shards x, float probability, u64 seed);

variables first_and_zeros(variables equal);
variables padded_parts(const shards& x);

shards trainable_shards(shards x);

// These two overwrite `to`, and are not differentiable.
void write_shards(const variable& from, const shards& to);
void write_shards(const shards& from, const shards& to);

// Each gives a heading, and then the elements of the whole.
std::string printed_shards(const shards& x, const std::ios_base& format);
std::string printed_replicas(const replicas& x, const std::ios_base& format);
std::string printed_terms(const variables& terms, const std::ios_base& format);
std::string printed_weights(const std::vector<weight_data>& parts, int axis,
                            const std::ios_base& format);

/// Throws unless the parts of a partial sum have one shape.
variables checked_terms(variables terms);

/// Throws unless the arguments of `on_each` are cut alike, with their axes counted from the end.
void require_same_cut(const std::vector<std::pair<int, std::vector<i64>>>& cuts);

/// A sharded argument of `on_each` or `sum_of_each`.
struct sharded_argument {
  variables parts;  ///< absent ones stand for those of a quantized weight
  int axis_from_end;
};

/// Calls `f` for the device at `index`. With `keeps_axis`, throws if the result is known not to be
/// a part along the arguments' axis.
variable call_on_shard(const std::function<variable()>& f, std::size_t index,
                       const std::vector<sharded_argument>& arguments, bool keeps_axis);

/// The results of `on_each`, which must still have the `sizes` of its arguments.
shards cut_as_before(variables results, int axis_from_end, const std::vector<i64>& sizes);

/// Makes the walks through structs stop at a spread tensor.
template <Distributed X>
struct transfer_rule<X> {
  template <Device To>
  static rebound<X, To> apply(const X& /*x*/) {
    static_assert(!Distributed<X>,
                  "transfer cannot move a spread tensor in a struct; call join_on or sum_on on it");
    std::terminate();
  }
};

}  // namespace berth::detail
