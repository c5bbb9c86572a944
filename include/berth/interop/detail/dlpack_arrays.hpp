// Arrays to and from the structs of DLPack.
#pragma once

#include <berth/tensor/create.hpp>

// PyTorch and others bring their own copy under another path.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

namespace berth::detail {

inline DLDataType dlpack_type(dtype type) {
  constexpr std::uint8_t boolean = 6;  // kDLBool, from DLPack 0.8 on
  constexpr std::array<std::uint8_t, 8> codes{kDLFloat, kDLBfloat, kDLFloat, kDLInt,
                                              kDLInt,   kDLInt,    kDLUInt,  boolean};
  return {codes[static_cast<std::size_t>(type)], static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

inline std::string dlpack_type_name(DLDataType type) {
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  return text(type.code < kinds.size() ? kinds[type.code] : text("type ", type.code, " of bits: "),
              type.bits, type.lanes == 1 ? "" : text("x", type.lanes));
}

inline void check_dlpack_device(const device& place, DLDevice where) {
  const auto kind = static_cast<int>(where.device_type);
  const bool host = kind == kDLCPU || kind == kDLCUDAHost;
  require(host || kind == kDLCUDA || kind == kDLCUDAManaged, "from_dlpack: device type ", kind,
          " is neither a CPU nor CUDA");
  // Managed memory has no reliable device id, so `borrow` checks its address instead.
  const bool same_gpu = kind == kDLCUDAManaged || where.device_id == place.id().index;
  require(place.backend().host_memory ? host : !host && same_gpu, "from_dlpack: the tensor is ",
          host ? "in host memory" : text("on cuda:", where.device_id), ", not on ", place.name(),
          "; take it where it is and call transfer");
}

/// `release` is called once berth is done with the memory, but not if this throws.
inline array import_dlpack(device& place, dtype type, const DLTensor& from, CUstream_st* stream,
                           bool read_only, std::function<void()> release) {
  check_dlpack_device(place, from.device);
  const DLDataType wanted = dlpack_type(type);
  require(from.dtype.code == wanted.code && from.dtype.bits == wanted.bits && from.dtype.lanes == 1,
          "from_dlpack: the elements are ", dlpack_type_name(from.dtype), ", not ",
          dlpack_type_name(wanted), "; name their own type, and cast afterwards");
  require(from.ndim >= 0 && from.ndim <= shape::max_rank, "from_dlpack: the tensor has ", from.ndim,
          " axes; at most ", shape::max_rank, " are taken");
  require(from.ndim == 0 || from.shape != nullptr, "from_dlpack: the shape is null");
  shape extents;
  for (int axis = 0; axis < from.ndim; ++axis) extents.push_back(from.shape[axis]);
  const bool empty = extents.elements() == 0;
  shape strides = dense_strides(extents);
  for (int axis = 0; axis < from.ndim && from.strides != nullptr && !empty; ++axis) {
    if (extents[axis] > 1) strides[axis] = from.strides[axis];  // others may hold anything
  }
  void* data = from.data == nullptr ? nullptr : static_cast<char*>(from.data) + from.byte_offset;
  array out = borrow("from_dlpack", place, type, data, extents, strides);
  if (empty) {
    release();
    return out;
  }
  if (gpu_device* cuda = place.as_gpu()) {
    cuda->order("from_dlpack", stream, cuda->stream(stream_kind::compute));
    release = [cuda, stream, last = std::move(release)] {
      cuda->order("from_dlpack", cuda->stream(stream_kind::compute), stream);
      last();
    };
  }
  out.memory->set_loan(read_only, std::move(release));
  return out;
}

template <class Managed>
array import_managed(device& place, dtype type, Managed* from, CUstream_st* stream) {
  require(from != nullptr, "from_dlpack: the managed tensor is null");
  bool read_only = false;
#ifdef DLPACK_MAJOR_VERSION
  if constexpr (std::same_as<Managed, DLManagedTensorVersioned>) {
    require(from->version.major == DLPACK_MAJOR_VERSION, "from_dlpack: the tensor is of DLPack ",
            from->version.major, ".", from->version.minor, "; ask its producer for version ",
            DLPACK_MAJOR_VERSION);
    read_only = (from->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  }
#endif
  return import_dlpack(place, type, from->dl_tensor, stream, read_only, [from] {
    if (from->deleter != nullptr) from->deleter(from);
  });
}

/// What a consumer holds: a share of the memory, and the shape that `managed` points into.
template <class Managed>
struct dlpack_export {
  array held;
  CUstream_st* stream = nullptr;
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set on export

  static void release(Managed* done) noexcept {
    const std::unique_ptr<dlpack_export> self(static_cast<dlpack_export*>(done->manager_ctx));
    gpu_device* cuda = self->held.place().as_gpu();
    if (cuda == nullptr) return;
    try {
      cuda->order("to_dlpack", self->stream, cuda->stream(stream_kind::compute));
    } catch (...) {  // NOLINT(bugprone-empty-catch): a failed GPU reports at its next wait
    }
  }
};

template <class Managed>
Managed* export_dlpack(const array& x, CUstream_st* stream) {
  device& place = x.place();
  const view first = view{x.memory->after_all_copies(), x.type} + x.offset;
  if (gpu_device* cuda = place.as_gpu()) {
    cuda->order("to_dlpack", cuda->stream(stream_kind::compute), stream);
  } else {
    place.record()->wait();
    place.throw_faults_of_thread();
  }
  auto owner = std::make_unique<dlpack_export<Managed>>();
  owner->held = x;
  owner->stream = stream;
  DLTensor& out = owner->managed.dl_tensor;
  // The offset goes into the pointer, as several consumers ignore `byte_offset`.
  out.data = x.elements() == 0 ? nullptr : first.data;
  out.device = {.device_type = static_cast<DLDeviceType>(place.backend().dlpack_device),
                .device_id = place.backend().host_memory ? 0 : place.id().index};
  out.ndim = x.rank();
  out.dtype = dlpack_type(x.type);
  out.shape = const_cast<i64*>(owner->held.extents.begin());
  out.strides = const_cast<i64*>(owner->held.strides.begin());
  owner->managed.manager_ctx = owner.get();
  owner->managed.deleter = dlpack_export<Managed>::release;
  return &owner.release()->managed;
}

}  // namespace berth::detail
