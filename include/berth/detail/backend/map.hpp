// Element-wise work on arrays: formulas, fills, casts and strided copies.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// An array or a host number.
struct operand {
  operand() = default;
  operand(const array& value) : source(&value) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  operand(Number value) : real(static_cast<float>(value)), integral(std::is_integral_v<Number>) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number
    if constexpr (std::is_integral_v<Number>) whole = static_cast<i64>(value);
  }

  bool floating() const { return source != nullptr ? is_floating(source->type) : !integral; }

  const array* source = nullptr;
  float real = 0;
  i64 whole = 0;
  bool integral = true;
};

/// out = formula(a, b, c), with the operands broadcast to `out`, which may be one of them.
BERTH_LAZY void map_into(const array& out, formula which, const operand& a, const operand& b = {},
                         const operand& c = {});

/// A new array with the type and shape of `a`.
BERTH_LAZY array map(formula which, const array& a, const operand& b = {}, const operand& c = {});

BERTH_LAZY array filled(device& place, dtype type, const shape& extents, const operand& value);

/// Copies within one device, converting and broadcasting as needed.
BERTH_LAZY void assign(const array& to, const array& from);

/// A dense copy.
BERTH_LAZY array copied(const array& x, dtype type);

// These return their argument if it already has the form asked for.
BERTH_LAZY array as_type(const array& x, dtype type);
BERTH_LAZY array as_dense(const array& x);
BERTH_LAZY array as_dense(const array& x, dtype type);

BERTH_LAZY array reshaped(const array& x, const shape& extents);

/// `x` as [all leading axes, last axis], with each row dense.
BERTH_LAZY array as_rows(const array& x);

}  // namespace berth::detail

#ifndef BERTH_PREBUILT
#include <berth/detail/backend/map.inl>
#endif
