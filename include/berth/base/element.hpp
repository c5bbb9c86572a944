// The element types of tensors, and their run-time names.
#pragma once

#include <berth/base/half.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>

namespace berth {

/// The types that can have a gradient.
template <class T>
concept Floating = std::same_as<T, float> || std::same_as<T, bf16> || std::same_as<T, f16>;

/// The types of labels and token ids.
template <class T>
concept Index = std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;

/// The types that a tensor can hold.
template <class T>
concept Element = Floating<T> || Index<T> || std::same_as<T, std::uint8_t> ||
                  std::same_as<T, std::int8_t> || std::same_as<T, bool>;

/// An element type as a run-time value.
enum class dtype : std::uint8_t { f32, bf16, f16, i64, i32, i8, u8, boolean };

template <Element T>
inline constexpr dtype dtype_of = std::same_as<T, float>          ? dtype::f32
                                  : std::same_as<T, bf16>         ? dtype::bf16
                                  : std::same_as<T, f16>          ? dtype::f16
                                  : std::same_as<T, std::int64_t> ? dtype::i64
                                  : std::same_as<T, std::int32_t> ? dtype::i32
                                  : std::same_as<T, std::int8_t>  ? dtype::i8
                                  : std::same_as<T, std::uint8_t> ? dtype::u8
                                                                  : dtype::boolean;

constexpr const char* to_string(dtype type) {
  constexpr const char* names[] = {"f32", "bf16", "f16", "i64", "i32", "i8", "u8", "bool"};
  return names[static_cast<int>(type)];
}

namespace detail {

BERTH_HOST_DEVICE constexpr bool is_floating(dtype type) { return type <= dtype::f16; }

/// The accumulator type for sums of `type`.
constexpr dtype summed_in(dtype type) { return is_floating(type) ? dtype::f32 : dtype::i64; }

/// Bytes per element.
BERTH_HOST_DEVICE constexpr i64 size_of(dtype type) {
  if (type == dtype::f32 || type == dtype::i32) return 4;
  if (type == dtype::bf16 || type == dtype::f16) return 2;
  return type == dtype::i64 ? 8 : 1;
}

/// The type of a host literal for elements of `T`: float for bf16 and f16.
template <class T>
using literal = std::conditional_t<Floating<T>, float, T>;

/// The result types of sums and means.
template <class T>
using sum_type = std::conditional_t<Floating<T>, T, i64>;

template <class T>
using mean_type = std::conditional_t<Floating<T>, T, float>;

}  // namespace detail
}  // namespace berth
