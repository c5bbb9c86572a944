// Layout operations and their gradients.
#pragma once

#include <berth/detail/backend/reduce.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

BERTH_OUT_OF_LINE variable reshape_variable(const variable& x, shape extents) {
  const shape asked = extents;
  const auto* free = std::find(asked.begin(), asked.end(), -1);
  require(std::count_if(asked.begin(), asked.end(), [](i64 extent) { return extent < 0; }) ==
              (free != asked.end() ? 1 : 0),
          "reshape: the shape ", asked, " may have one -1, and no other negative extent");
  if (free != asked.end()) {
    const auto axis = static_cast<int>(free - asked.begin());
    extents[axis] = 1;
    extents[axis] = x.value.elements() / larger<i64>(extents.elements(), 1);
  }
  require(extents.elements() == x.value.elements(), "reshape: a tensor of shape ", x.value.extents,
          " cannot take the shape ", asked);
  return record("reshape", reshaped(x.value, extents), {x.origin},
                [](array gradient, gradient_sink& inputs) {
                  gradient = reshaped(gradient, inputs.extents(0));
                  inputs.add(0, std::move(gradient));
                });
}

BERTH_OUT_OF_LINE variable slice_variable(const variable& x, int axis, i64 first, i64 last,
                                          i64 step) {
  axis = axis_of("slice", x.value.extents, axis);
  const i64 length = x.value.extents[axis];
  const i64 start = first < 0 ? first + length : first;
  const i64 end = last < 0 ? last + length : last;
  require(start >= 0 && start <= end && end <= length, "slice: ", first, " to ", last,
          " is not within axis ", axis, " of the shape ", x.value.extents);
  require(step >= 1, "slice: the step is ", step, ", not at least 1; call flip to reverse an axis");
  const auto part_of = [=](const array& whole) {
    array part = sliced(whole, axis, start, end == start ? 0 : (end - start - 1) / step + 1);
    if (part.extents[axis] > 1) part.strides[axis] *= step;
    return part;
  };
  return record("slice", part_of(x.value), {x.origin},
                [=](const array& gradient, gradient_sink& inputs) {
                  const gradient_buffer whole = inputs.buffer(0);
                  if (!whole.accumulate) map_into(whole.data, formula::copy, 0.0F);
                  const array part = part_of(whole.data);
                  map_into(part, formula::add, part, gradient);
                });
}

BERTH_OUT_OF_LINE variable select_variable(const variable& x, int axis, i64 index) {
  axis = axis_of("select", x.value.extents, axis);
  const i64 length = x.value.extents[axis];
  require(index >= -length && index < length, "select: index ", index, " is not within axis ", axis,
          " of the shape ", x.value.extents);
  if (index < 0) index += length;
  return squeeze_variable(slice_variable(x, axis, index, index + 1), axis);
}

BERTH_OUT_OF_LINE std::vector<variable> split_variable(const variable& x, int axis,
                                                       const std::vector<i64>& sizes) {
  const shape& extents = x.value.extents;
  axis = axis_of("split", extents, axis);
  std::vector<variable> parts;
  i64 start = 0;
  for (const i64 size : sizes) {
    require(size >= 0 && size <= extents[axis] - start, "split: a part of size ", size, " from ",
            start, " is not within axis ", axis, " of the shape ", extents);
    parts.push_back(slice_variable(x, axis, start, start + size));
    start += size;
  }
  require(start == extents[axis], "split: the sizes add up to ", start, ", but axis ", axis,
          " of the shape ", extents, " has ", extents[axis]);
  return parts;
}

BERTH_OUT_OF_LINE std::vector<i64> equal_parts(const shape& extents, int axis, i64 parts) {
  axis = axis_of("split", extents, axis);
  require(parts > 0 && extents[axis] % parts == 0, "split: axis ", axis, " of the shape ", extents,
          " does not divide into ", parts, " equal parts; pass a list of sizes");
  std::vector<i64> sizes(static_cast<std::size_t>(parts), extents[axis] / parts);
  return sizes;
}

BERTH_OUT_OF_LINE variable transpose_variable(const variable& x, int first, int second) {
  first = axis_of("transpose", x.value.extents, first);
  second = axis_of("transpose", x.value.extents, second);
  return record("transpose", transposed(x.value, first, second), {x.origin},
                [=](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, transposed(gradient, first, second));
                });
}

BERTH_OUT_OF_LINE variable expand_variable(const variable& x, const shape& extents) {
  if (extents == x.value.extents) return x;
  extents.elements();
  require(broadcast("expand", x.value.extents, extents) == extents, "expand: the shape ",
          x.value.extents, " does not broadcast to ", extents);
  return record("expand", expanded(x.value, extents), {x.origin},
                [](const array& gradient, gradient_sink& inputs) {
                  inputs.add(0, sum_to(gradient, inputs.extents(0)));
                });
}

BERTH_OUT_OF_LINE variable concatenate_variables(const std::vector<variable>& parts, int axis) {
  require(!parts.empty(), "concatenate: there are no tensors");
  const array& model = parts[0].value;
  axis = axis_of("concatenate", model.extents, axis);
  shape extents = model.extents;
  std::vector<i64> starts{0};
  std::vector<std::shared_ptr<node>> origins;
  for (const variable& part : parts) {
    if (part.value.rank() == model.rank()) extents[axis] = part.value.extents[axis];
    require(part.value.extents == extents, "concatenate: the shapes ", model.extents, " and ",
            part.value.extents, " differ beside axis ", axis);
    starts.push_back(starts.back() + extents[axis]);
    origins.push_back(part.origin);
  }
  extents[axis] = starts.back();
  const auto piece = [axis, starts](const array& whole, std::size_t i) {
    return sliced(whole, axis, starts[i], starts[i + 1] - starts[i]);
  };
  const array out = allocate(model.place(), model.type, extents);
  for (std::size_t i = 0; i < parts.size(); ++i) assign(piece(out, i), parts[i].value);
  return record("concatenate", out, origins,
                [piece, count = parts.size()](const array& gradient, gradient_sink& inputs) {
                  for (std::size_t i = 0; i < count; ++i) inputs.add(i, piece(gradient, i));
                });
}

BERTH_OUT_OF_LINE variable permute_variable(const variable& x, const std::vector<int>& order) {
  const shape& extents = x.value.extents;
  require(std::ssize(order) == extents.rank(), "permute: the order has ", order.size(),
          " axes, and must name each of the shape ", extents, " once");
  some_axes(order).in("permute", extents);  // refuses an axis that is missing or named twice
  array y = x.value;
  for (int axis = 0; const int from : order) {
    y.extents[axis] = extents[from];
    y.strides[axis++] = x.value.strides[from];
  }
  return record("permute", y, {x.origin}, [order](const array& gradient, gradient_sink& inputs) {
    array back = gradient;
    for (int axis = 0; const int to : order) {
      back.extents[to] = gradient.extents[axis];
      back.strides[to] = gradient.strides[axis++];
    }
    inputs.add(0, std::move(back));
  });
}

BERTH_OUT_OF_LINE variable squeeze_variable(const variable& x, const some_axes& which) {
  const shape& extents = x.value.extents;
  axis_set dropped = which.in("squeeze", extents);
  for (int axis = 0; axis < extents.rank(); ++axis) {
    if (!dropped.has(axis) || extents[axis] == 1) continue;
    require(which.all(), "squeeze: axis ", axis, " of the shape ", extents,
            " does not have an extent of 1; slice or reduce it first");
    dropped.bits ^= 1U << axis;
  }
  return reshape_variable(x, without(extents, dropped));
}

BERTH_OUT_OF_LINE variable unsqueeze_variable(const char* name, const variable& x, int axis) {
  const shape& extents = x.value.extents;
  const int rank = extents.rank();
  require(rank < shape::max_rank, name, ": the shape ", extents,
          " has no room for another axis; call reshape");
  require(axis >= -rank - 1 && axis <= rank, name, ": a new axis of the shape ", extents,
          " is from ", -rank - 1, " to ", rank, ", not ", axis);
  if (axis < 0) axis += rank + 1;
  return reshape_variable(
      x, appended(appended(axes(extents, 0, axis), {1}), axes(extents, axis, rank)));
}

BERTH_OUT_OF_LINE variable stack_variables(std::vector<variable> parts, int axis) {
  require(!parts.empty(), "stack: there are no tensors");
  const shape extents = parts[0].value.extents;
  for (variable& part : parts) {
    require(part.value.extents == extents, "stack: the shapes ", extents, " and ",
            part.value.extents, " differ; call pad, or use concatenate");
    part = unsqueeze_variable("stack", part, axis);
  }
  return concatenate_variables(parts, axis);
}

BERTH_OUT_OF_LINE variable pad_variable(const variable& x, int axis, i64 before, i64 after,
                                        const operand& value) {
  axis = axis_of("pad", x.value.extents, axis);
  require(before >= 0 && after >= 0, "pad: the amounts ", before, " and ", after,
          " must be at least 0; call slice to cut");
  require(before <= max_elements && after <= max_elements, "pad: the amounts ", before, " and ",
          after, " are more than a tensor holds");
  const i64 length = x.value.extents[axis];
  shape extents = x.value.extents;
  extents[axis] += before + after;
  const array y = allocate(x.value.place(), x.value.type, extents);
  map_into(sliced(y, axis, 0, before), formula::copy, value);
  assign(sliced(y, axis, before, length), x.value);
  map_into(sliced(y, axis, before + length, after), formula::copy, value);
  return record("pad", y, {x.origin}, [=](const array& gradient, gradient_sink& inputs) {
    inputs.add(0, sliced(gradient, axis, before, length));
  });
}

BERTH_OUT_OF_LINE variable copy_variable(const variable& x) {
  return record("clone", copied(x.value, x.value.type), {x.origin},
                [](array gradient, gradient_sink& inputs) { inputs.add(0, std::move(gradient)); });
}

}  // namespace berth::detail
