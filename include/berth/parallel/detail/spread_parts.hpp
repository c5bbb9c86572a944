// The shards and terms of distributed tensors, with their types erased.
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

BERTH_LAZY place_list places_in(const variables& parts);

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

/// Throws for a distributed tensor that is default-constructed or moved from.
BERTH_LAZY void require_parts(std::size_t count);

/// The shape that these parts have when they are joined. Throws if they cannot be.
BERTH_LAZY shape joined_shape(const std::vector<shape>& parts, int axis);

struct shards {
  variables parts;
  int axis = 0;

  shards() = default;
  /// Throws unless the parts differ only along the axis.
  BERTH_LAZY shards(variables given, int along);

  BERTH_LAZY shape whole() const;
  BERTH_LAZY std::vector<i64> sizes() const;
};

/// Throws unless each part is on its device.
BERTH_LAZY void require_devices(const variables& parts,
                                std::initializer_list<device* (*)()> expected);

// All of these are differentiable.

BERTH_LAZY variable sum_of_parts(device& target, const variables& terms);
BERTH_LAZY variable joined_parts(device& target, const shards& x);

/// Shard i is taken from `sources[i]`, and goes to `targets[i]`.
BERTH_LAZY shards shard_from(const place_list& targets, const variables& sources, int axis,
                             const std::vector<i64>& sizes);

BERTH_LAZY variables copies_of_whole(const shards& x);
BERTH_LAZY shards shards_of_sum(const variables& terms, int axis, const std::vector<i64>& sizes);
BERTH_LAZY shards reshard(const shards& x, int axis, const std::vector<i64>& sizes);

/// Consecutive slices of the whole along `axis`. Slices of the sharded axis are resharded evenly.
BERTH_LAZY std::vector<shards> split_shards(const shards& x, int axis,
                                            const std::vector<i64>& sizes);

/// With each part's share of the mask that the whole tensor would get.
BERTH_LAZY shards dropout_shards(shards x, float probability, u64 seed);

BERTH_LAZY variables first_and_zeros(variables equal);
BERTH_LAZY variables padded_parts(const shards& x);

BERTH_LAZY shards trainable_shards(shards x);

// These two overwrite `to`, and are not differentiable.
BERTH_LAZY void write_shards(const variable& from, const shards& to);
BERTH_LAZY void write_shards(const shards& from, const shards& to);

/// Throws unless the parts of a partial sum have one shape.
BERTH_LAZY variables checked_terms(variables terms);

/// Makes the walks through structs stop at a distributed tensor.
template <Distributed X>
struct transfer_rule<X> {
  template <Device To>
  static rebound<X, To> apply(const X& /*x*/) {
    static_assert(
        !Distributed<X>,
        "transfer cannot move a distributed tensor in a struct; call join_on or sum_on on it");
    std::terminate();
  }
};

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/parallel/detail/spread_parts.inl>
#endif
