// The scan behind `cumsum`. Its gradient is the reversed scan.
#pragma once

#include <berth/detail/backend/kernels/scan.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/ops/cumsum.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_LAZY inline array running_sums(const array& given, int axis, dtype type, bool reversed) {
  device& place = given.place();
  array out = allocate(place, type, given.extents);
  if (out.elements() == 0) return out;
  const array x = as_dense(given);
  const shape sizes = around(x.extents, axis);
  const i64 outer = sizes[0], length = sizes[1], inner = sizes[2];
  const scan_tuning& tuning = place.tuning().scan;
  const i64 span = smaller(length, inner == 1 ? tuning.last_axis_span : tuning.span);
  const i64 parts = divide_up(length, span);
  running_sum_kernel kernel{.in = x.read(),
                            .out = {},
                            .totals = {},
                            .outer = outer,
                            .length = length,
                            .inner = inner,
                            .span = span,
                            .parts = parts,
                            .reversed = reversed};
  array totals;
  if (parts > 1) {
    totals = allocate(place, summed_in(type), {outer, parts, inner});
    kernel.totals = totals.write();
    launch(place, kernel);
    totals = running_sums(totals, 1, totals.type, /*reversed=*/false);
    kernel.totals = totals.read();
  }
  kernel.out = out.write();
  launch(place, kernel);
  return out;
}

BERTH_OUT_OF_LINE variable cumsum_variable(const variable& x, int axis, dtype type) {
  axis = axis_of("cumsum", x.value.extents, axis);
  return record("cumsum", running_sums(x.value, axis, type, /*reversed=*/false), {x.origin},
                [axis](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, running_sums(gradient, axis, gradient.type, /*reversed=*/true));
                });
}

}  // namespace berth::detail
