// Working memory for one thread's tile of a GEMM or of attention.
#pragma once

#include <berth/base/detail/config.hpp>

#include <cstddef>
#include <vector>

namespace berth::detail {

/// At least so many bytes, aligned to a cache line and of any content. They are the calling
/// thread's until it asks again with the same `User`, and are freed when it ends.
template <class User>
std::byte* thread_scratch(i64 bytes) {
  struct alignas(64) line {
    std::byte bytes[64];
  };
  thread_local std::vector<line> lines;
  const auto count = static_cast<std::size_t>(divide_up(bytes, sizeof(line)));
  if (lines.size() < count) lines = std::vector<line>(count);
  return reinterpret_cast<std::byte*>(lines.data());
}

}  // namespace berth::detail
