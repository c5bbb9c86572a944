// Making arrays, and views of them.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/memory_watch.hpp>

#include <cstring>

namespace berth::detail {

BERTH_OUT_OF_LINE view array::read() const {
  if (memory) operand_devices::note(place());
  return read_unchecked();
}

BERTH_OUT_OF_LINE view array::write() const {
  if (memory) operand_devices::note(place());
  return write_unchecked();
}

BERTH_OUT_OF_LINE view array::read_unchecked() const {
  if (!memory) return {};
  memory_watch::record_read(memory, extents);
  return view{memory->for_reading(), type} + offset;
}

BERTH_OUT_OF_LINE view array::write_unchecked() const {
  if (!memory) return {};
  memory_watch::record_write(*memory);
  return view{memory->for_writing(), type} + offset;
}

BERTH_OUT_OF_LINE bool array::dense() const {
  i64 step = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (extents[axis] != 1 && strides[axis] != step) return elements() == 0;
    step *= extents[axis];
  }
  return true;
}

BERTH_OUT_OF_LINE array allocate(device& place, dtype type, const shape& extents,
                                 stream_kind first_user) {
  array out;
  out.type = type;
  out.extents = extents;
  out.memory = std::make_shared<storage>(place, out.bytes(), first_user);
  out.strides = dense_strides(extents);
  return out;
}

BERTH_OUT_OF_LINE array allocate_strided(device& place, dtype type, i64 rows, i64 columns,
                                         i64 stride) {
  return sliced(allocate(place, type, {rows, stride}), 1, 0, columns);
}

BERTH_OUT_OF_LINE array upload(device& place, dtype type, const shape& extents, const void* from) {
  array out = allocate(place, type, extents);
  if (out.bytes() == 0) return out;
  void* target = out.write().data;
  place.check_operands("upload");  // a table of pointers has those of its entries
  place.upload(target, out.bytes(), [from](void* to, std::size_t offset, std::size_t bytes) {
    std::memcpy(to, static_cast<const char*>(from) + offset, bytes);
  });
  lineage::current().launched();
  return out;
}

BERTH_OUT_OF_LINE void require_distinct_elements(const char* operation, const array& x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    require(x.extents[axis] <= 1 || x.strides[axis] != 0, operation,
            ": the destination repeats its elements along axis ", axis);
  }
}

BERTH_OUT_OF_LINE array sliced(array x, int axis, i64 first, i64 count) {
  if (count > 0) x.offset += first * x.strides[axis];
  x.extents[axis] = count;
  return x;
}

BERTH_OUT_OF_LINE array transposed(array x, int first, int second) {
  std::swap(x.extents[first], x.extents[second]);
  std::swap(x.strides[first], x.strides[second]);
  return x;
}

BERTH_OUT_OF_LINE array expanded(array x, const shape& extents) {
  shape strides = extents;
  for (int axis = -extents.rank(); axis < 0; ++axis) {
    strides[axis] = axis >= -x.rank() && x.extents[axis] != 1 ? x.strides[axis] : 0;
  }
  x.extents = extents;
  x.strides = strides;
  return x;
}

BERTH_OUT_OF_LINE std::optional<array> viewed(array x, const shape& extents) {
  shape strides = dense_strides(extents);
  if (!x.dense()) {
    // Walk inwards out. `room` is what is left of the current run of evenly spaced elements.
    int from = x.rank() - 1;
    i64 room = 1;
    i64 step = 1;
    for (int axis = extents.rank() - 1; axis >= 0; --axis) {
      for (; room % extents[axis] != 0; room *= x.extents[from--]) {
        if (room == 1)
          step = x.strides[from];
        else if (x.extents[from] != 1 && x.strides[from] != room * step)
          return std::nullopt;
      }
      strides[axis] = step;
      step *= extents[axis];
      room /= extents[axis];
    }
  }
  x.extents = extents;
  x.strides = strides;
  return x;
}

}  // namespace berth::detail
