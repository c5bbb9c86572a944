// Macros and small utilities for host and device code.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __CUDACC__
#define BERTH_HOST_DEVICE __host__ __device__
#else
#define BERTH_HOST_DEVICE
#endif

// Lets a host-and-device template call host-only functions when it runs on the host.
#ifdef __NVCC__
#define BERTH_ANY_CALLABLE _Pragma("nv_exec_check_disable")
#else
#define BERTH_ANY_CALLABLE
#endif

#ifdef __CUDA_ARCH__
#define BERTH_UNROLL _Pragma("unroll")
#define BERTH_NO_UNROLL _Pragma("unroll 1")
#else
#define BERTH_UNROLL
#define BERTH_NO_UNROLL
#endif

// Forced inlining and unrolling, for short loops whose values must stay in registers on a CPU too.
#define BERTH_INLINE [[gnu::always_inline]] BERTH_HOST_DEVICE inline
#if defined(__CUDACC__)
#define BERTH_UNROLL_ALWAYS BERTH_UNROLL
#else
#define BERTH_UNROLL_ALWAYS _Pragma("GCC unroll 16")
#endif

#ifdef __SANITIZE_ADDRESS__
#define BERTH_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define BERTH_ADDRESS_SANITIZER
#endif
#endif

// Marks state that all shared libraries of a process share, also under -fvisibility=hidden.
#define BERTH_SHARED __attribute__((visibility("default")))

// Marks the function with which an optional component registers itself. It runs before the
// program's static initializers, once for each translation unit that includes it.
#define BERTH_REGISTRATION __attribute__((constructor(101))) inline

// BERTH_OUT_OF_LINE marks the definitions in .inl files. With BERTH_PREBUILT only the prebuilt
// library compiles them, and must emit them although it calls none.
//
// BERTH_LAZY marks their declarations, and inline functions that use containers, streams or JSON.
// Header-only, all of these are templates without arguments, so a function that the program does
// not call is only parsed, and instantiates nothing. A lambda within one is a dependent name.
#ifdef BERTH_PREBUILT
#ifndef BERTH_LAZY
#define BERTH_LAZY
#endif
#define BERTH_OUT_OF_LINE BERTH_LAZY [[gnu::weak]]
#else
#define BERTH_LAZY template <int...>
#ifdef __NVCC__  // which ignores attributes on a template's second declaration, and warns
#define BERTH_OUT_OF_LINE BERTH_LAZY
#else
#define BERTH_OUT_OF_LINE BERTH_LAZY [[gnu::noinline]]
#endif
#endif

namespace berth::detail {

using i64 = std::int64_t;
using u64 = std::uint64_t;
using u32 = std::uint32_t;

/// The most elements of a tensor: at 8 bytes each, their offsets still fit an `i64`.
inline constexpr i64 max_elements = i64{1} << 59;

BERTH_HOST_DEVICE constexpr i64 divide_up(i64 value, i64 step) { return (value + step - 1) / step; }
BERTH_HOST_DEVICE constexpr i64 round_up(i64 value, i64 step) {
  return divide_up(value, step) * step;
}

// std::min and std::max are host functions.
template <class V>
BERTH_HOST_DEVICE constexpr V smaller(V a, V b) {
  return b < a ? b : a;
}
template <class V>
BERTH_HOST_DEVICE constexpr V larger(V a, V b) {
  return a < b ? b : a;
}

/// Holds a value that is never destroyed, so that tensors in static variables can outlive `main`.
template <class T>
union immortal {
  immortal() : value() {}
  ~immortal() {}  // NOLINT(modernize-use-equals-default): a defaulted one would be deleted
  T value;
};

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

template <class T>
class scoped_value {
 public:
  scoped_value(T& target, T value)
      : target_(&target), before_(std::exchange(target, std::move(value))) {}
  scoped_value(const scoped_value&) = delete;
  scoped_value& operator=(const scoped_value&) = delete;
  ~scoped_value() { *target_ = before_; }

  T before() const { return before_; }

 private:
  T* target_;
  T before_;
};

}  // namespace berth::detail
