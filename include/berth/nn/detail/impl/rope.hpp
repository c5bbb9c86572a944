// The table, the rotation and its gradient.
#pragma once

#include <berth/nn/detail/norm_pass.hpp>
#include <berth/nn/rope.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array rotary_array(const array& given, const array& frequencies) {
  require(frequencies.rank() == 1, "rotary_table: the frequencies have shape ", frequencies.extents,
          ", not [head size / 2]");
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

inline array turned(const array& given, const array& table, float direction) {
  const shape by_token = around(given.extents, given.rank() - 2);
  array y = allocate_like(given);
  turn_into(reshaped(y, by_token), reshaped(as_dense(given), by_token), table, direction);
  return y;
}

BERTH_OUT_OF_LINE variable rope_variable(const variable& x, const array& given) {
  check_rotary_table(x.value.extents, given.extents);
  const array table = as_dense(given);
  return record("rope", turned(x.value, table, 1), {x.origin},
                [kept = saved(table)](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, turned(gradient, *kept, -1));
                });
}

}  // namespace berth::detail
