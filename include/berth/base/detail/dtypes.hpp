// What code asks of an element type that it knows only at run time.
#pragma once

#include <berth/base/element.hpp>

namespace berth::detail {

BERTH_HOST_DEVICE constexpr bool is_floating(dtype type) { return type <= dtype::f16; }

/// The type in which elements of this one are added up.
constexpr dtype summed_in(dtype type) { return is_floating(type) ? dtype::f32 : dtype::i64; }

/// Bytes an element.
BERTH_HOST_DEVICE constexpr i64 size_of(dtype type) {
  if (type == dtype::f32 || type == dtype::i32) return 4;
  if (type == dtype::bf16 || type == dtype::f16) return 2;
  return type == dtype::i64 ? 8 : 1;
}

}  // namespace berth::detail
