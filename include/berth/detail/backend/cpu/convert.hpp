// Conversion of runs of host elements, compiled once for all CPU kernels.
#pragma once

#include <berth/base/detail/view.hpp>
#include <berth/detail/backend/cpu/isa.hpp>
#include <berth/detail/math/pack.hpp>
#include <berth/detail/math/scalar.hpp>

#include <algorithm>
#include <cstring>

namespace berth::detail {

template <class To, class From>
void convert_run(To* __restrict to, const From* __restrict from, i64 count) {
  // Runs of a fixed size that cannot alias have no tail, so they vectorize at -O2.
  constexpr int width = 32;
  i64 at = 0;
  for (; at + width <= count; at += width) {
    for (int lane = 0; lane < width; ++lane) to[at + lane] = convert<To>(from[at + lane]);
  }
  for (; at < count; ++at) to[at] = convert<To>(from[at]);
}

/// Calls `f` with the typed pointer of a floating-point view.
template <class F>
[[gnu::always_inline]] inline void with_numbers(view x, F f) {
  if (x.type == dtype::f32) return f(x.as<float>());
  return x.type == dtype::bf16 ? f(x.as<bf16>()) : f(x.as<f16>());
}

template <class To, class From>
void convert_strided(To* to, i64 to_stride, const From* from, i64 from_stride, i64 count) {
  if constexpr (std::is_same_v<To, From>) {
    if (to_stride == 1 && from_stride == 1 && count > 0) {
      std::memcpy(to, from, static_cast<std::size_t>(count) * sizeof(To));
      return;
    }
  } else if constexpr (Floating<To> && Floating<From>) {
    if (to_stride == 1 && from_stride == 1)
      return with_host_isa<cpu_isa::avx512>([=](auto /*isa*/) { convert_run(to, from, count); });
  }
  for (i64 at = 0; at < count; ++at) to[at * to_stride] = convert<To>(from[at * from_stride]);
}

template <class V>
[[gnu::noinline]] void read_elements(V* to, view from, i64 count, i64 stride) {
  from.visit([&](const auto* typed) { convert_strided(to, 1, typed, stride, count); });
}

template <class V>
[[gnu::noinline]] void write_elements(view to, const V* from, i64 count, i64 stride) {
  to.visit([&](auto* typed) { convert_strided(typed, stride, from, 1, count); });
}

/// Reads `count` floating-point elements, and writes zeros from there up to `padded`.
template <class V>
void read_padded(V* to, i64 padded, view from, i64 count) {
  with_numbers(from, [&](const auto* typed) { convert_run(to, typed, count); });
  std::fill(to + count, to + padded, V(0));
}

/// The first finite value that would be infinite as a `To`, or null. `count` is a multiple of 64.
template <std::same_as<f16> To>
[[gnu::noinline]] const float* first_beyond(const float* values, i64 count) {
  const auto overflows = [](float v) { return u32{fabsf(v) >= 65520} & u32{is_finite(v)}; };
  u32 any = 0;
  for (i64 at = 0; at < count; at += 64) {
    for (int lane = 0; lane < 64; ++lane) any |= overflows(values[at + lane]);
  }
  return any == 0 ? nullptr : std::find_if(values, values + count, overflows);
}

#ifdef BERTH_PREBUILT
// These loops must be vectorized, so only map.inl instantiates them. Otherwise the linker might
// keep a copy that was compiled with less optimization.
extern template void read_elements(float*, view, i64, i64);
extern template void write_elements(view, const float*, i64, i64);
extern template const float* first_beyond<f16>(const float*, i64);
#endif

}  // namespace berth::detail
