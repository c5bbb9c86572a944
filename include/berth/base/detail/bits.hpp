// Working on a number's bits, on the host and on a GPU.
#pragma once

#include <berth/base/detail/config.hpp>

#include <cstring>

namespace berth::detail {

template <class To, class From>
BERTH_HOST_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

/// `condition ? yes : no` without a branch, which would stop the host's vectoriser.
template <class V>
BERTH_HOST_DEVICE V pick(bool condition, V yes, V no) {
#ifndef __CUDA_ARCH__
  if constexpr (sizeof(V) == sizeof(u32)) {
    const u32 mask = 0U - static_cast<u32>(condition);
    return same_bits<V>((same_bits<u32>(yes) & mask) | (same_bits<u32>(no) & ~mask));
  }
#endif
  return condition ? yes : no;
}

}  // namespace berth::detail
