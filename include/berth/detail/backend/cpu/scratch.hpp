// Working memory for one thread's tile of a GEMM or of attention.
#pragma once

#include <berth/base/detail/config.hpp>

#include <cstddef>
#include <vector>

namespace berth::detail {

/// At least `bytes` of uninitialized, cache-aligned memory. It is valid until this thread asks
/// again with the same `User`, and is freed when the thread ends.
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
