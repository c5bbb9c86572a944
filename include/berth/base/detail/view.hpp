// What a kernel sees of a tensor: an address and an element type.
#pragma once

#include <berth/base/element.hpp>

#include <type_traits>

namespace berth::detail {

/// Converts between element types. A float that an integer type cannot hold saturates.
template <class To, class From>
BERTH_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (Floating<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return static_cast<float>(value) != 0;
  } else if constexpr (Floating<From>) {
    constexpr float limit = 0x1.fffffep62F;
    constexpr i64 highest =
        static_cast<i64>(~u64{0} >> (64 - 8 * sizeof(To) + std::is_signed_v<To>));
    constexpr i64 lowest = std::is_signed_v<To> ? -highest - 1 : 0;
    const float wide = value;
    const i64 whole = wide != wide ? 0 : static_cast<i64>(larger(-limit, smaller(limit, wide)));
    return static_cast<To>(larger(lowest, smaller(highest, whole)));
  } else {
    return static_cast<To>(value);
  }
}

/// Memory on some device. The type is a run-time value, so one kernel serves every element type.
struct view {
  void* data = nullptr;
  dtype type = dtype::f32;

  BERTH_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  BERTH_HOST_DEVICE view operator+(i64 elements) const {
    return {static_cast<char*>(data) + elements * size_of(type), type};
  }

  template <class T>
  BERTH_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }

  /// Calls `f` with the typed pointer.
  BERTH_ANY_CALLABLE
  template <class F>
  BERTH_HOST_DEVICE auto visit(F f) const {
    switch (type) {
      case dtype::f32: return f(as<float>());
      case dtype::bf16: return f(as<bf16>());
      case dtype::f16: return f(as<f16>());
      case dtype::i64: return f(as<std::int64_t>());
      case dtype::i32: return f(as<std::int32_t>());
      case dtype::i8: return f(as<std::int8_t>());
      case dtype::u8: return f(as<std::uint8_t>());
      default: return f(as<bool>());
    }
  }

  /// One element of a floating-point view.
  BERTH_HOST_DEVICE float number(i64 at) const {
    if (type == dtype::f32) return as<float>()[at];
    return type == dtype::bf16 ? static_cast<float>(as<bf16>()[at])
                               : static_cast<float>(as<f16>()[at]);
  }

  BERTH_HOST_DEVICE void set_number(i64 at, float value) const {
    if (type == dtype::f32)
      as<float>()[at] = value;
    else if (type == dtype::bf16)
      as<bf16>()[at] = bf16(value);
    else
      as<f16>()[at] = f16(value);
  }

  /// One element of a view of labels or ids.
  BERTH_HOST_DEVICE i64 index(i64 at) const {
    return type == dtype::i64 ? as<std::int64_t>()[at] : as<std::int32_t>()[at];
  }

  template <class V>
  BERTH_HOST_DEVICE V get(i64 at) const {
    return visit([at](auto* typed) { return convert<V>(typed[at]); });
  }

  template <class V>
  BERTH_HOST_DEVICE void set(i64 at, V value) const {
    visit([at, value](auto* typed) {
      typed[at] = convert<std::remove_pointer_t<decltype(typed)>>(value);
    });
  }
};

/// Rows of adjacent elements, `stride` elements apart.
struct matrix_view {
  view first{};
  i64 stride = 0;

  BERTH_HOST_DEVICE explicit operator bool() const { return first.data != nullptr; }
  BERTH_HOST_DEVICE view row(i64 index) const { return first + index * stride; }
};

}  // namespace berth::detail
