// Reducing variables, and their gradients.
#pragma once

#include <berth/backend/reduce.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable reduce_variable(const char* name, const variable& x, reducer which,
                                           dtype type, std::optional<int> axis, bool keep,
                                           bool average) {
  const shape& extents = x.value.extents;
  const int first = axis ? axis_of(name, extents, *axis) : 0;
  const int last = axis ? first + 1 : extents.rank();
  const i64 length = axes(extents, first, last).elements();
  require(which == reducer::sum || length > 0, name, ": the shape ", extents,
          " has nothing to choose from");
  const float divisor = average ? static_cast<float>(length) : 1;
  const array y = is_floating(type) ? reduce(x.value, which, first, last, type, divisor)
                                    : reduce<i64>(x.value, which, first, last, type);

  const bool chooses = which != reducer::sum;
  const variable kept = record(
      name, y, {x.origin},
      [=, input = saved(chooses ? x.value : array{}), result = saved(chooses ? y : array{})](
          const array& gradient, gradient_sink& inputs) {
        const array wide = as_type(gradient, dtype::f32);
        if (!chooses)
          return inputs.add(
              0, expanded(as_type(map(formula::divide, wide, divisor), type), inputs.extents(0)));
        // Ties share the gradient evenly.
        const array chosen = map(formula::equal, *input, *result);
        const array share =
            map(formula::divide, wide, reduce(chosen, reducer::sum, first, last, dtype::f32));
        inputs.add(0, map(formula::multiply, chosen, share));
      });
  return keep ? kept
              : reshape_variable(
                    kept, appended(axes(extents, 0, first), axes(extents, last, extents.rank())));
}

BERTH_OUT_OF_LINE array first_largest(const array& x, int axis) {
  axis = axis_of("argmax", x.extents, axis);
  const i64 length = x.extents[axis];
  const array top = reduce_variable("argmax", x, reducer::maximum, x.type, axis, true).value;
  const array largest = allocate(x.place(), dtype::boolean, x.extents);
  map_into(largest, formula::not_equal, x, x);
  const array equal = allocate_like(largest);
  map_into(equal, formula::equal, x, top);
  map_into(largest, formula::maximum, largest, equal);

  shape along{length};
  while (along.rank() < x.rank() - axis) along.push_back(1);
  const array positions = allocate(x.place(), dtype::i64, x.extents);
  map_into(positions, formula::select, largest,
           reshaped(counting_array(x.place(), dtype::i64, length), along), length);
  return reduce_variable("argmax", positions, reducer::minimum, dtype::i64, axis, false).value;
}

}  // namespace berth::detail
