// A pack is the run of adjacent elements that one thread handles at a time: one 16-byte access on
// a GPU, a few vector registers on a CPU.
#pragma once

#include <berth/base/half.hpp>
#include <type_traits>

namespace berth::detail {

template <class V, int Width>
struct pack {
  V lanes[static_cast<unsigned>(Width)];

  BERTH_HOST_DEVICE V& operator[](int lane) { return lanes[lane]; }
  BERTH_HOST_DEVICE const V& operator[](int lane) const { return lanes[lane]; }
};

/// The pack of `f(lane)`.
BERTH_ANY_CALLABLE
template <int Width, class F>
BERTH_HOST_DEVICE auto generate(F f) {
  pack<decltype(f(0)), Width> out;
  BERTH_UNROLL
  for (int lane = 0; lane < Width; ++lane) out[lane] = f(lane);
  return out;
}

/// Applies `f` lane by lane.
BERTH_ANY_CALLABLE
template <class F, int Width, class V, class... Rest>
BERTH_HOST_DEVICE auto each(F f, const pack<V, Width>& first, const Rest&... rest) {
  pack<decltype(f(first[0], rest[0]...)), Width> out;
  BERTH_UNROLL
  for (int lane = 0; lane < Width; ++lane) out[lane] = f(first[lane], rest[lane]...);
  return out;
}

/// Combines the lanes pairwise, which vectorizes and also rounds better than a running total.
template <class V, int Width, class F>
BERTH_HOST_DEVICE V fold(const pack<V, Width>& values, F f) {
  if constexpr (Width == 1) {
    return values[0];
#ifndef __CUDA_ARCH__
  } else if constexpr (Width == 16 && std::is_same_v<V, float> && requires { F::takes_vectors; }) {
    // The same steps in the narrowest vectors, where the vectorizer would go on lane by lane.
    using four = float __attribute__((vector_size(16)));
    four parts[4];
    __builtin_memcpy(parts, values.lanes, sizeof parts);
    const four rest = f(f(parts[0], parts[2]), f(parts[1], parts[3]));
    return f(f(rest[0], rest[2]), f(rest[1], rest[3]));
#endif
  } else {
    return fold(
        generate<Width / 2>([&](int lane) { return f(values[lane], values[lane + Width / 2]); }),
        f);
  }
}

struct add_values {
  static constexpr bool takes_vectors = true;

  template <class V>
  BERTH_HOST_DEVICE V operator()(V a, V b) const {
    return a + b;
  }
};

struct multiply_values {
  template <class V>
  BERTH_HOST_DEVICE V operator()(V a, V b) const {
    return a * b;
  }
};

struct larger_value {
  static constexpr bool takes_vectors = true;

  template <class V>
  BERTH_HOST_DEVICE V operator()(V a, V b) const {
    return larger(a, b);
  }
};

struct smaller_value {
  template <class V>
  BERTH_HOST_DEVICE V operator()(V a, V b) const {
    return smaller(a, b);
  }
};

template <class V, int Width>
BERTH_HOST_DEVICE V total(const pack<V, Width>& values) {
  return fold(values, add_values{});
}

template <int Width>
BERTH_HOST_DEVICE float dot(const pack<float, Width>& a, const pack<float, Width>& b) {
  return total(each(multiply_values{}, a, b));
}

template <int Width>
BERTH_HOST_DEVICE pack<float, Width> scaled(const pack<float, Width>& values, float factor) {
  return each([factor](float value) { return value * factor; }, values);
}

}  // namespace berth::detail
