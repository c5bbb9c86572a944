// Reading a checkpoint's tensor straight into its shards. Each device gets only its own part.
#pragma once

#include <berth/io/checkpoint.hpp>
#include <berth/parallel/detail/spread_slots.hpp>

namespace berth {

/// The values as `T`, dequantized if they are stored quantized. `sizes` are as for `shard`.
template <Element T, Device... D>
sharded<T, D...> load_sharded(const checkpoint& source, std::string_view name, int axis,
                              const std::vector<std::int64_t>& sizes = {}) {
  using namespace detail;
  axis = axis_of("load_sharded", source.shape_of(name), axis);
  return access::typed<sharded<T, D...>>(shards(
      plain_parts(load_parts(source, name, places_of<D...>(), dtype_of<T>, axis, sizes, false)),
      axis));
}

/// A layer's matrix, quantized if `load_weight` would return it so. A quantized one is split only
/// between quantization blocks: the default sizes respect that, and sizes that do not throw.
template <Floating T, Device... D>
sharded_weight<T, D...> load_sharded_weight(const checkpoint& source, std::string_view name,
                                            int axis, const std::vector<std::int64_t>& sizes = {}) {
  using namespace detail;
  axis = axis_of("load_sharded_weight", source.shape_of(name), axis);
  return access::typed<sharded_weight<T, D...>>(
      load_parts(source, name, places_of<D...>(), dtype_of<T>, axis, sizes, true), axis);
}

}  // namespace berth
