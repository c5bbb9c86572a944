// The checks that `on_each` keeps its arguments' sharding.
#pragma once

#include <berth/parallel/detail/each_part.hpp>
#include <berth/tensor/detail/shard_watch.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE void require_same_sharding(
    const std::vector<std::pair<int, std::vector<i64>>>& cuts) {
  for (const auto& [axis, sizes] : cuts) {
    require(axis == cuts[0].first, "on_each: the arguments are sharded along the axes ",
            cuts[0].first, " and ", axis, ", counted from the end; shard one again");
    require(
        sizes == cuts[0].second,
        "on_each: the arguments' parts differ in size; shard one again with the other's sizes()");
  }
}

BERTH_OUT_OF_LINE variable call_on_shard(const std::function<variable()>& f, std::size_t index,
                                         const std::vector<sharded_argument>& arguments,
                                         bool keeps_axis) {
  shard_watch watch;
  for (const auto& [parts, axis] : arguments) {
    if (parts[index]) watch.mark(parts[index].value, axis);
  }
  variable result = f();
  if (!keeps_axis) return result;
  require(!watch.is_partial_sum(result.value),
          "on_each: the function contracts or reduces the sharded axis, so its results are the "
          "terms of a sum; add them up with sum_of_each, or name the result's axis with "
          "on_each(axis, ...)");
  const int before = arguments[0].axis_from_end;
  const int after = watch.axis_of(result.value).value_or(before);
  require(after == before, "on_each: the function moves the sharded axis from ", before, " to ",
          after, "; name the result's axis with on_each(axis, ...)");
  return result;
}

BERTH_OUT_OF_LINE shards sharded_as_before(variables results, int axis_from_end,
                                           const std::vector<i64>& sizes) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const shape& got = results[i].value.extents;
    require(got.rank() >= -axis_from_end && got[axis_from_end] == sizes[i],
            "on_each: a part of size ", sizes[i], " has given the shape ", got,
            "; name the result's axis with on_each(axis, ...), or add the results up with "
            "sum_of_each. To cut a fused tensor into its sections, call split on the whole");
  }
  return {std::move(results), axis_from_end};
}

}  // namespace berth::detail
