// Moves arrays between devices, and to the host.
#pragma once

#include <berth/detail/backend/map.hpp>

namespace berth::detail {

/// Copies `x` to the host in row-major order. Waits, and throws the device's pending faults.
BERTH_LAZY void download(void* to, const array& x);

/// Copies into an existing array of the same type and shape, on any device.
BERTH_LAZY void copy_into(const array& to, const array& from);

/// `x` on `target`: itself if it is there already, otherwise a dense copy.
BERTH_LAZY array moved_to(device& target, const array& x);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/detail/backend/copy.inl>
#endif
