// Gather and scatter, each of which is the other's gradient.
#pragma once

#include <berth/ops/detail/positions.hpp>
#include <berth/ops/index.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable taken(const char* name, const variable& x, int axis,
                                 const array& index) {
  return record(name, take_at(x.value, axis, index), {x.origin},
                [axis, kept = saved(index)](const array& gradient, gradient_sink& inputs) {
                  const gradient_buffer sum = inputs.buffer(0);
                  if (!sum.accumulate) map_into(sum.data, formula::copy, 0.0F);
                  add_at(sum.data, axis, *kept, gradient);
                });
}

/// The part of `x` that `index` reaches along the other axes.
BERTH_LAZY inline variable reached_by(const char* operation, const variable& x, int axis,
                                      const array& index) {
  const shape& extents = x.value.extents;
  require(index.rank() == extents.rank(), operation, ": the index has shape ", index.extents,
          ", and needs as many axes as ", extents, "; call unsqueeze, or use index_select");
  variable reached = x;
  for (int other = 0; other < extents.rank(); ++other) {
    if (other == axis || index.extents[other] == extents[other]) continue;
    require(index.extents[other] < extents[other], operation, ": an index of shape ", index.extents,
            " may be larger than ", extents, " only along axis ", axis);
    reached = slice_variable(reached, other, 0, index.extents[other]);
  }
  return reached;
}

BERTH_OUT_OF_LINE variable gather_variable(const variable& x, int axis, const array& index) {
  axis = axis_of("gather", x.value.extents, axis);
  const variable reached = reached_by("gather", x, axis, index);
  const array positions = as_dense(index);
  check_positions("gather", positions, x.value.extents[axis]);
  return taken("gather", reached, axis, positions);
}

/// A copy of `x` with `source` at the dense `index`.
BERTH_LAZY inline array replaced_at(const array& x, int axis, const array& index,
                                    const array& source) {
  array y = copied(x, x.type);
  const array part = reached_by("scatter", y, axis, index).value, dense = as_dense(part);
  add_at(dense, axis, index, source, /*replaces=*/true);
  if (!part.dense()) assign(part, dense);
  return y;
}

BERTH_OUT_OF_LINE variable scatter_variable(const variable& x, int axis, const array& index,
                                            const variable& source) {
  axis = axis_of("scatter", x.value.extents, axis);
  require(broadcast("scatter", source.value.extents, index.extents) == index.extents,
          "scatter: the source has shape ", source.value.extents, ", but the index has ",
          index.extents);
  const variable values = expand_variable(source, index.extents);
  const array positions = as_dense(index);
  check_positions("scatter", positions, x.value.extents[axis]);
  return record(
      "scatter", replaced_at(x.value, axis, positions, values.value), {x.origin, values.origin},
      [axis, kept = saved(positions)](const array& gradient, gradient_sink& inputs) {
        const array& at = *kept;
        device& place = at.place();
        if (inputs.wants(0))
          inputs.add(0,
                     replaced_at(gradient, axis, at, filled(place, gradient.type, at.extents, 0)));
        if (!inputs.wants(1)) return;
        // Of the elements with one index, only the one that was kept gets a gradient.
        const array reached = reached_by("scatter", gradient, axis, at).value;
        const array order = reshaped(counting_array(place, dtype::i64, at.elements()), at.extents);
        const array winners = filled(place, dtype::i64, reached.extents, -1);
        add_at(winners, axis, at, order, /*replaces=*/true);
        const array own = take_at(reached, axis, at);
        map_into(own, formula::select, map(formula::equal, take_at(winners, axis, at), order), own,
                 0.0F);
        inputs.add(1, own);
      });
}

/// `index` as a dense list whose values the device checks.
inline array checked_list(const char* operation, const array& index, i64 available) {
  require(index.rank() == 1, operation, ": the index has shape ", index.extents,
          ", and must have one axis; call reshape(index, {-1})");
  array positions = as_dense(index);
  check_positions(operation, positions, available);
  return positions;
}

BERTH_OUT_OF_LINE variable index_select_variable(const variable& x, int axis, const array& index) {
  axis = axis_of("index_select", x.value.extents, axis);
  return taken("index_select", x, axis, checked_list("index_select", index, x.value.extents[axis]));
}

BERTH_OUT_OF_LINE variable index_add_variable(const variable& x, int axis, const array& index,
                                              const variable& source) {
  axis = axis_of("index_add", x.value.extents, axis);
  shape expected = x.value.extents;
  expected[axis] = index.elements();
  require(source.value.extents == expected, "index_add: the source has shape ",
          source.value.extents, ", but ", expected[axis], " indices along axis ", axis, " of ",
          x.value.extents, " need ", expected);
  const array positions = checked_list("index_add", index, x.value.extents[axis]);
  const array y = copied(x.value, x.value.type);
  add_at(y, axis, positions, source.value);
  return record("index_add", y, {x.origin, source.origin},
                [axis, kept = saved(positions)](array gradient, gradient_sink& inputs) {
                  if (inputs.wants(1)) inputs.add(1, take_at(gradient, axis, *kept));
                  inputs.add(0, std::move(gradient));
                });
}

BERTH_OUT_OF_LINE array one_hot_array(const array& index, i64 classes, dtype type) {
  require(classes > 0, "one_hot: there are ", classes, " classes, and must be at least 1");
  require(index.rank() < shape::max_rank, "one_hot: the shape ", index.extents,
          " has no room for another axis; call reshape");
  const array positions = as_dense(index);
  array out = allocate(index.place(), type, appended(index.extents, {classes}));
  check_positions("one_hot", positions, classes);
  launch(index.place(),
         one_hot_kernel{
             .index = positions.read(), .out = out.write(), .size = {index.elements(), classes}});
  return out;
}

}  // namespace berth::detail
