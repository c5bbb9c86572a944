// The table, the rotation and its gradient.
#pragma once

#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/rope.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <numeric>

namespace berth::detail {

BERTH_OUT_OF_LINE array rotary_array(const array& given, const array& frequencies) {
  require(frequencies.rank() == 1, "rotary_table: the frequencies have shape ", frequencies.extents,
          ", not [rotary size / 2]");
  const array positions = as_dense(given);
  const array rates = as_dense(frequencies);
  array table =
      allocate(given.place(), dtype::f32, appended(given.extents, {2 * rates.extents[0]}));
  launch(table.place(), rotary_table_kernel{.positions = positions.read(),
                                            .frequencies = rates.read(),
                                            .table = table.write(),
                                            .size = {positions.elements(), rates.extents[0], 16}});
  return table;
}

BERTH_OUT_OF_LINE array sectioned_rotary_array(const array& positions, const array& frequencies,
                                               const std::vector<i64>& sections) {
  require(positions.rank() == 2 && positions.extents[0] == std::ssize(sections),
          "rotary_table: the positions have shape ", positions.extents, ", but ", sections.size(),
          " sections need [", sections.size(), ", tokens]");
  const i64 tokens = positions.extents[1], half = frequencies.elements();
  require(frequencies.rank() == 1 &&
              std::ranges::all_of(sections, [&](i64 size) { return size >= 0 && size <= half; }) &&
              std::accumulate(sections.begin(), sections.end(), i64{0}) == half,
          "rotary_table: the sections do not add up to the frequencies, of shape ",
          frequencies.extents);
  const array table = allocate(positions.place(), dtype::f32, {tokens, 2, half});
  i64 axis = 0, first = 0;
  for (const i64 size : sections) {
    const array own =
        rotary_array(sliced(positions, 0, axis++, 1), sliced(frequencies, 0, first, size));
    assign(sliced(table, 2, std::exchange(first, first + size), size),
           reshaped(own, {tokens, 2, size}));
  }
  return reshaped(table, {tokens, 2 * half});
}

inline array rotated_copy(const array& given, const array& table, float direction) {
  const shape by_token = around(given.extents, given.rank() - 2);
  const bool partial = table.extents[-1] < given.extents[-1];
  array y = partial ? copied(given, given.type) : allocate_like(given);
  apply_rope(reshaped(y, by_token), reshaped(partial ? y : as_dense(given), by_token), table,
             direction);
  return y;
}

BERTH_OUT_OF_LINE variable rope_variable(const variable& x, const array& given,
                                         std::optional<i64> rotary_size) {
  const shape& extents = x.value.extents;
  check_rotary_table(extents, given.extents,
                     rotary_size.value_or(extents.rank() > 0 ? extents[-1] : 0));
  if (rotary_size == 0 || extents[-1] == 0) return x;
  const array table = as_dense(given);
  return record("rope", rotated_copy(x.value, table, 1), {x.origin},
                [kept = saved(table)](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, rotated_copy(gradient, *kept, -1));
                });
}

}  // namespace berth::detail
