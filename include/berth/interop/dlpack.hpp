// Tensors to and from other libraries, without a copy. Needs dlpack.h, version 0.6 or later; with
// 1.x there are versioned tensors too.
//
// `stream` is the other library's stream for a GPU tensor, by default the legacy default stream. It
// must outlive the shared tensor. CPU devices ignore it, and the host waits instead.
#pragma once

#include <berth/interop/detail/dlpack_arrays.hpp>
#include <berth/tensor/create.hpp>

namespace berth {

/// Takes ownership of `managed`: its deleter runs after the last view of the result is gone. If
/// this throws, as for a device or element type other than `D` and `T`, the caller still owns it.
template <Element T, Device D>
tensor<T, D> from_dlpack(DLManagedTensor* managed, CUstream_st* stream = nullptr) {
  return detail::access::make<T, D>(
      detail::import_managed(detail::device_for<D>(), dtype_of<T>, managed, stream));
}

/// The same without ownership: as with `wrap`, the memory must outlive the result and its views.
template <Element T, Device D>
tensor<T, D> from_dlpack(const DLTensor& borrowed, CUstream_st* stream = nullptr) {
  return detail::access::make<T, D>(detail::import_dlpack(
      detail::device_for<D>(), dtype_of<T>, borrowed, stream, /*read_only=*/false, [] {}));
}

/// Shares `x`'s elements until the consumer calls the deleter. Waits on a CPU device; on a GPU,
/// `stream` does. Throws for read-only memory, which this struct cannot mark.
template <Element T, Device D>
[[nodiscard]] DLManagedTensor* to_dlpack(const tensor<T, D>& x, CUstream_st* stream = nullptr) {
  const detail::array& value = detail::access::of(x).value;
  detail::require(!value.memory->read_only(),
                  "to_dlpack: the tensor is read-only; call to_dlpack_versioned, or clone it");
  return detail::export_dlpack<DLManagedTensor>(value, stream);
}

#ifdef DLPACK_MAJOR_VERSION

/// If `managed` is marked read-only, an operation that would write to the result throws.
template <Element T, Device D>
tensor<T, D> from_dlpack(DLManagedTensorVersioned* managed, CUstream_st* stream = nullptr) {
  return detail::access::make<T, D>(
      detail::import_managed(detail::device_for<D>(), dtype_of<T>, managed, stream));
}

/// Like `to_dlpack`. The result is marked read-only if `x` came in so.
template <Element T, Device D>
[[nodiscard]] DLManagedTensorVersioned* to_dlpack_versioned(const tensor<T, D>& x,
                                                            CUstream_st* stream = nullptr) {
  const detail::array& value = detail::access::of(x).value;
  auto* out = detail::export_dlpack<DLManagedTensorVersioned>(value, stream);
  out->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  out->flags = value.memory->read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  return out;
}

#endif

}  // namespace berth
