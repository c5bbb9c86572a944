// The position of a shard within the whole tensor.
#pragma once

#include <berth/base/detail/shapes.hpp>

#include <vector>

namespace berth::detail {

/// The indices [first, first + count) along `axis` of a tensor of the shape `whole`.
struct region {
  static constexpr int flat = -1;  ///< as an axis: the elements in row-major order

  shape whole;
  int axis = 0;
  i64 first = 0, count = 0;
};

/// The largest shard of a flattened array that is split over ranks. Large shards start aligned,
/// and cut no block of 8-bit AdamW's state.
inline i64 elements_per_rank(i64 count, i64 ranks) {
  const i64 each = divide_up(count, ranks);
  if (count >= 4096) return round_up(each, 256);
  return each < 1024 ? each : round_up(each, 8);
}

/// Splits an axis into `sizes`, or without them into near-equal multiples of `step`.
BERTH_LAZY inline std::vector<region> regions_of(std::string_view name, const shape& whole,
                                                 int axis, std::size_t parts,
                                                 const std::vector<i64>& sizes, i64 step = 1) {
  const std::string operation(name);
  axis = axis_of(operation.c_str(), whole, axis);
  const i64 length = whole[axis], steps = divide_up(length, step), count = static_cast<i64>(parts);
  const bool even = sizes.empty();
  require(even || sizes.size() == parts, name, ": there are ", sizes.size(), " sizes for ", parts,
          " devices");
  std::vector<region> all;
  i64 first = 0;
  for (i64 i = 0; i < count; ++i) {
    const i64 size =
        even ? smaller(length - first, (steps / count + (i < steps % count ? 1 : 0)) * step)
             : sizes[static_cast<std::size_t>(i)];
    require(size >= 0 && size <= length - first, name, ": a part of size ", size, " from ", first,
            " is not within axis ", axis, " of the shape ", whole);
    require(first % step == 0 || size == 0, name, ": a part starts at ", first,
            ", but the quantized blocks allow only multiples of ", step);
    all.push_back({whole, axis, first, size});
    first += size;
  }
  require(first == length, name, ": the sizes add up to ", first, ", but axis ", axis,
          " of the shape ", whole, " has ", length);
  return all;
}

}  // namespace berth::detail
