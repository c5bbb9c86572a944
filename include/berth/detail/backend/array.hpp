// A tensor with its element type and device erased, and the views of it that need no copy.
#pragma once

#include <berth/base/detail/shapes.hpp>
#include <berth/detail/backend/storage.hpp>

#include <optional>

namespace berth::detail {

struct array {
  std::shared_ptr<storage> memory;
  dtype type = dtype::f32;
  shape extents;
  shape strides;   ///< in elements, never negative
  i64 offset = 0;  ///< in elements

  // Out of line, so that typed code stays small however many tags a program uses.
  [[gnu::noinline]] array() noexcept = default;
  [[gnu::noinline]] array(const array&) noexcept = default;
  [[gnu::noinline]] array(array&&) noexcept = default;
  [[gnu::noinline]] array& operator=(const array&) noexcept = default;
  [[gnu::noinline]] array& operator=(array&&) noexcept = default;
  [[gnu::noinline]] ~array() = default;

  explicit operator bool() const { return memory != nullptr; }
  device& place() const { return memory->owner(); }
  int rank() const { return extents.rank(); }
  i64 elements() const { return extents.elements(); }
  std::size_t bytes() const { return static_cast<std::size_t>(elements() * size_of(type)); }

  /// The first element, for the work that this thread queues next on the compute stream, which
  /// checks the device. An absent array gives an empty view.
  BERTH_LAZY view read() const;
  BERTH_LAZY view write() const;

  /// The same without that check: for the caller's own work, or only to wait for copies.
  BERTH_LAZY view read_unchecked() const;
  BERTH_LAZY view write_unchecked() const;

  /// The same for an array of two axes whose rows are dense.
  matrix_view read_rows() const { return memory ? matrix_view{read(), strides[0]} : matrix_view{}; }
  matrix_view write_rows() const {
    return memory ? matrix_view{write(), strides[0]} : matrix_view{};
  }

  BERTH_LAZY bool dense() const;

  /// Whether an operation may overwrite it. Queued work does not count as an owner.
  bool exclusive() const { return memory.use_count() == 1 && !memory->borrowed() && dense(); }
};

/// An uninitialised dense array.
BERTH_LAZY array allocate(device& place, dtype type, const shape& extents,
                          stream_kind first_user = stream_kind::compute);

inline array allocate_like(const array& model) {
  return allocate(model.place(), model.type, model.extents);
}

/// A dense array with a copy of host memory. Does not wait for the device.
BERTH_LAZY array upload(device& place, dtype type, const shape& extents, const void* from);

/// Room for `count` plain structs that only kernels look into.
template <class Record>
array allocate_records(device& place, i64 count) {
  return allocate(place, dtype::u8, {count * static_cast<i64>(sizeof(Record))});
}

/// An uninitialised [rows, columns], with `stride` elements from one row to the next.
BERTH_LAZY array allocate_strided(device& place, dtype type, i64 rows, i64 columns, i64 stride);

/// Throws if two elements of `x` may share an address, as they do after broadcasting.
BERTH_LAZY void require_distinct_elements(const char* operation, const array& x);

BERTH_LAZY array sliced(array x, int axis, i64 first, i64 count);

BERTH_LAZY array transposed(array x, int first = -2, int second = -1);

/// Repeats `x` to a shape that it broadcasts to.
BERTH_LAZY array expanded(array x, const shape& extents);

/// The same elements in another shape, if strides can express that.
BERTH_LAZY std::optional<array> viewed(array x, const shape& extents);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/detail/backend/array.inl>
#endif
