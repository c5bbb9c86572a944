// Definitions of the element-wise array functions.
#pragma once

#include <berth/detail/backend/kernels/map.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/map.hpp>

namespace berth::detail {

#ifdef BERTH_PREBUILT
template void read_elements(float*, view, i64, i64);
template void write_elements(view, const float*, i64, i64);
template const float* first_beyond<f16>(const float*, i64);
#endif

template <class V>
void launch_map(const array& out, formula which, const std::array<operand, 3>& inputs) {
  map_kernel<V> kernel;
  kernel.which = which;
  std::array<shape, 4> strides{out.strides};
  for (std::size_t i = 1; i < 4; ++i) {
    const operand& input = inputs[i - 1];
    strides[i] = expanded(input.source != nullptr ? *input.source : array{}, out.extents).strides;
    if (input.source != nullptr) kernel.operands[i].data = input.source->read();
    if constexpr (std::is_same_v<V, float>)
      kernel.operands[i].constant = input.real;
    else
      kernel.operands[i].constant = input.whole;
  }
  kernel.operands[0].data = out.write();

  // Coalesce adjacent axes that are contiguous in every operand. The first run is the columns.
  kernel.size = {1, 1};
  kernel.operands[0].column_stride = 1;
  int run = -1;
  int innermost = 0;
  i64 length = 1;
  for (int axis = out.rank() - 1; axis >= 0; --axis) {
    const i64 extent = out.extents[axis];
    if (extent == 1) continue;
    if (run < 0 || std::any_of(
                       strides.begin(), strides.end(),
                       [&](const shape& s) { return s[axis] != s[innermost] * length; })) {
      ++run;
      innermost = axis;
      length = 1;
      for (std::size_t i = 0; i < 4; ++i) {
        (run == 0 ? kernel.operands[i].column_stride : kernel.operands[i].strides[run - 1]) =
            strides[i][axis];
      }
    }
    length *= extent;
    (run == 0 ? kernel.size.columns : kernel.size.rows) *= extent;
    if (run > 0) kernel.extents[run - 1] = length;
  }
  kernel.axes = std::max(run, 0);
  launch(out.place(), kernel);
}

BERTH_OUT_OF_LINE void map_into(const array& out, formula which, const operand& a, const operand& b,
                                const operand& c) {
  if (which > formula::absolute || a.floating() || b.floating() || c.floating())
    launch_map<float>(out, which, {a, b, c});
  else
    launch_map<i64>(out, which, {a, b, c});
}

BERTH_OUT_OF_LINE array map(formula which, const array& a, const operand& b, const operand& c) {
  array out = allocate_like(a);
  map_into(out, which, a, b, c);
  return out;
}

BERTH_OUT_OF_LINE array filled(device& place, dtype type, const shape& extents,
                               const operand& value) {
  array out = allocate(place, type, extents);
  map_into(out, formula::copy, value);
  return out;
}

BERTH_OUT_OF_LINE void assign(const array& to, const array& from) {
  if (to.type != from.type || to.extents != from.extents || !to.dense() || !from.dense()) {
    map_into(to, formula::copy, from);
  } else if (to.elements() > 0) {
    const view source = from.read(), target = to.write();
    to.place().check_operands("copy");
    to.place().copy(stream_kind::compute, target.data, to.place(), source.data, to.bytes());
    lineage::current().launched();
  }
}

BERTH_OUT_OF_LINE array copied(const array& x, dtype type) {
  array out = allocate(x.place(), type, x.extents);
  assign(out, x);
  return out;
}

BERTH_OUT_OF_LINE array as_type(const array& x, dtype type) {
  return x.type == type ? x : copied(x, type);
}

BERTH_OUT_OF_LINE array as_dense(const array& x) { return !x || x.dense() ? x : copied(x, x.type); }

BERTH_OUT_OF_LINE array as_dense(const array& x, dtype type) {
  return x ? as_dense(as_type(x, type)) : x;
}

BERTH_OUT_OF_LINE array reshaped(const array& x, const shape& extents) {
  if (auto same = viewed(x, extents)) return std::move(*same);
  return reshaped(copied(x, x.type), extents);
}

BERTH_OUT_OF_LINE array as_rows(const array& x) {
  const shape extents{leading(x.extents).elements(), x.extents[-1]};
  const array rows = reshaped(x, extents);
  return rows.strides[1] == 1 || extents[1] <= 1 ? rows : copied(rows, x.type);
}

}  // namespace berth::detail
