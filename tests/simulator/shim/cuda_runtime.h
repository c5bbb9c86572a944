// Stands in front of the toolkit's header, so that a host compiler can compile CUDA kernels.
#pragma once
#pragma GCC system_header

#define __shared__ thread_local
#define __launch_bounds__(...)

#include_next <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <simulator/runtime/kernels.hpp>
#include <tuple>
#include <utility>

namespace simulator {

/// Adds the words of `value` that could be pointers. Padding may hold stale ones, so a compiler
/// that cannot clear it leaves structs unchecked.
template <class T>
void add_words(std::vector<const void*>& words, T value) {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel's arguments are copied as bytes");
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&value);
#else
  if (!std::is_pointer_v<T>) return;
#endif
  for (std::size_t at = 0; at + sizeof(void*) <= sizeof(T); at += sizeof(void*))
    std::memcpy(&words.emplace_back(), reinterpret_cast<const char*>(&value) + at, sizeof(void*));
}

template <class... Values>
std::vector<const void*> words_in(const Values&... values) {
  std::vector<const void*> words;
  (add_words(words, values), ...);
  return words;
}

template <class... Parameters>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   std::type_identity_t<Parameters>... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's arguments take at most 4 KiB");
  return queue_kernel(
      *config, reinterpret_cast<const void*>(kernel), [=] { kernel(arguments...); },
      words_in(arguments...));
}

inline unsigned lane() { return threadIdx.x % 32; }

/// A source outside the lane's group of `width` gives the lane its own value.
template <class T>
T shuffle(unsigned mask, T value, unsigned source, int width) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const auto group = static_cast<unsigned>(width);
  bits = exchange_in_warp(mask, bits, source / group == lane() / group ? source : lane());
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace simulator

#define cudaLaunchKernelEx ::simulator::launch

inline void __syncthreads() { simulator::sync_block(); }
inline void __syncwarp(unsigned mask = ~0U) { simulator::exchange_in_warp(mask, 0, 0); }

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  return simulator::shuffle(mask, value, simulator::lane() + distance, width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  return simulator::shuffle(mask, value, simulator::lane() ^ flip, width);
}

// Only one CUDA thread runs at a time.
inline void __threadfence() {}
inline unsigned atomicAdd(unsigned* sum, unsigned term) { return std::exchange(*sum, *sum + term); }

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline std::size_t __cvta_generic_to_shared(const void* shared) {
  return simulator::shared_offset_of(shared);
}
inline void* __cvta_shared_to_generic(std::size_t offset) { return simulator::shared_at(offset); }

inline int __popcll(unsigned long long bits) { return std::popcount(bits); }

/// Byte i of the result is the one of `high:low` that digit i of `selector` names.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  const auto byte = [=](int i) {
    return static_cast<unsigned>(bytes >> 8 * (selector >> 4 * i & 7) & 255);
  };
  return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}

#define __expf expf
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}
