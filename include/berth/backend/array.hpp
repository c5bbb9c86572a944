// A tensor with its element type and device erased, and the views of it that need no copy.
#pragma once

#include <berth/backend/storage.hpp>
#include <berth/base/shape.hpp>

#include <cstring>
#include <optional>

namespace berth::detail {

struct array {
  std::shared_ptr<storage> memory;
  dtype type = dtype::f32;
  shape extents;
  shape strides;   ///< in elements, never negative
  i64 offset = 0;  ///< in elements

  // Out of line, so that typed code stays small however many tags a program uses.
  array() = default;
  [[gnu::noinline]] array(const array&) = default;
  [[gnu::noinline]] array(array&&) noexcept = default;
  [[gnu::noinline]] array& operator=(const array&) = default;
  [[gnu::noinline]] array& operator=(array&&) noexcept = default;
  [[gnu::noinline]] ~array() = default;

  explicit operator bool() const { return memory != nullptr; }
  device& place() const { return memory->owner(); }
  int rank() const { return extents.rank(); }
  i64 elements() const { return extents.elements(); }
  std::size_t bytes() const { return static_cast<std::size_t>(elements() * size_of(type)); }

  /// The first element, for work on the compute queue. An absent array gives an empty view.
  view read() const { return memory ? view{memory->for_reading(), type} + offset : view{}; }
  view write() const { return memory ? view{memory->for_writing(), type} + offset : view{}; }

  /// The same for an array of two axes whose rows are dense.
  matrix_view read_rows() const { return memory ? matrix_view{read(), strides[0]} : matrix_view{}; }
  matrix_view write_rows() const {
    return memory ? matrix_view{write(), strides[0]} : matrix_view{};
  }

  bool dense() const {
    i64 step = 1;
    for (int axis = rank() - 1; axis >= 0; --axis) {
      if (extents[axis] != 1 && strides[axis] != step) return elements() == 0;
      step *= extents[axis];
    }
    return true;
  }

  /// Whether an operation may overwrite it. Queued work does not count as an owner.
  bool exclusive() const { return memory.use_count() == 1 && !memory->borrowed() && dense(); }
};

/// An uninitialised dense array.
[[gnu::noinline]] inline array allocate(device& place, dtype type, const shape& extents,
                                        lane first_user = lane::compute) {
  array out;
  out.type = type;
  out.extents = extents;
  out.memory = std::make_shared<storage>(place, out.bytes(), first_user);
  out.strides = dense_strides(extents);
  return out;
}

inline array allocate_like(const array& model) {
  return allocate(model.place(), model.type, model.extents);
}

/// A dense array with a copy of host memory. Does not wait for the device.
inline array upload(device& place, dtype type, const shape& extents, const void* from) {
  array out = allocate(place, type, extents);
  if (out.bytes() == 0) return out;
  place.upload(out.write().data, out.bytes(),
               [from](void* to, std::size_t offset, std::size_t bytes) {
                 std::memcpy(to, static_cast<const char*>(from) + offset, bytes);
               });
  return out;
}

/// Room for `count` plain structs that only kernels look into.
template <class Record>
array allocate_records(device& place, i64 count) {
  return allocate(place, dtype::u8, {count * static_cast<i64>(sizeof(Record))});
}

/// Throws if two elements of `x` may share an address, as they do after broadcasting.
inline void require_distinct_elements(const char* operation, const array& x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    require(x.extents[axis] <= 1 || x.strides[axis] != 0, operation,
            ": the destination repeats its elements along axis ", axis);
  }
}

inline array sliced(array x, int axis, i64 first, i64 count) {
  if (count > 0) x.offset += first * x.strides[axis];
  x.extents[axis] = count;
  return x;
}

inline array transposed(array x, int first = -2, int second = -1) {
  std::swap(x.extents[first], x.extents[second]);
  std::swap(x.strides[first], x.strides[second]);
  return x;
}

/// Repeats `x` to a shape that it broadcasts to.
inline array expanded(array x, const shape& extents) {
  shape strides = extents;
  for (int axis = -extents.rank(); axis < 0; ++axis) {
    strides[axis] = axis >= -x.rank() && x.extents[axis] != 1 ? x.strides[axis] : 0;
  }
  x.extents = extents;
  x.strides = strides;
  return x;
}

/// The same elements in another shape, if strides can express that.
inline std::optional<array> viewed(array x, const shape& extents) {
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
