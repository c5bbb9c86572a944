// The table, the rotation and its gradient.
#pragma once

#include <berth/backend/kernels/layers.hpp>
#include <berth/backend/launch.hpp>
#include <berth/nn/rope.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE array rotary_array(const array& given, const array& frequencies) {
  require(frequencies.rank() == 1, "rotary_table: the frequencies have shape ", frequencies.extents,
          ", not [head size / 2]");
  const array positions = as_dense(given);
  const array rates = as_dense(frequencies);
  array table =
      allocate(given.place(), dtype::f32, appended(given.extents, {2 * rates.extents[0]}));
  launch(table.place(), rotary_table_kernel{{},
                                            positions.read(),
                                            rates.read(),
                                            table.write(),
                                            {positions.elements(), rates.extents[0], 16}});
  return table;
}

inline array turned(const array& given, const array& table, float direction) {
  const array x = as_dense(given);
  array y = allocate_like(x);
  launch(x.place(), rope_kernel{{},
                                x.read(),
                                table.read(),
                                y.write(),
                                x.extents[-2],
                                leading(table.extents).elements(),
                                direction,
                                {leading(x.extents).elements(), x.extents[-1] / 2, 2}});
  return y;
}

BERTH_OUT_OF_LINE variable rope_variable(const variable& x, const array& given) {
  const shape& extents = x.value.extents;
  const int rank = extents.rank();
  require(given.rank() >= 1 && rank > given.rank() && extents[-1] % 2 == 0 &&
              given.extents ==
                  appended(axes(extents, rank - 1 - given.rank(), rank - 2), {extents[-1]}),
          "rope: a table of shape ", given.extents, " does not fit ", extents,
          ", which is [..., tokens, heads, even head size]");
  const array table = as_dense(given);
  return record("rope", turned(x.value, table, 1), {x.origin},
                [kept = saved(table)](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, turned(gradient, *kept, -1));
                });
}

}  // namespace berth::detail
