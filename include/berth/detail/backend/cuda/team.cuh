// A CUDA thread block as a kernel's team (see detail/backend/kernel.hpp).
#pragma once

#include <berth/detail/backend/kernel.hpp>

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace berth::detail {

inline constexpr int warp_size = 32;

/// A trivially copyable value as 32-bit words, for shuffles and shared memory.
template <class V>
struct words_of {
  static_assert(std::is_trivially_copyable_v<V>);
  u32 words[(sizeof(V) + 3) / 4];

  __device__ static words_of from(const V& value) {
    words_of out{};
    memcpy(out.words, &value, sizeof(V));
    return out;
  }

  /// `like` is overwritten. It is there so that `V` needs no default constructor.
  __device__ V value(V like) const {
    memcpy(static_cast<void*>(&like), words, sizeof(V));
    return like;
  }
};

/// Combines a whole warp's values in the order of its lanes. Only lane 0 gets the result.
template <class V, class Combine>
__device__ V reduce_to_first_lane(V value, Combine combine) {
  BERTH_UNROLL
  for (unsigned distance = 1; distance < warp_size; distance *= 2) {
    auto other = words_of<V>::from(value);
    BERTH_UNROLL
    for (u32& word : other.words) word = __shfl_down_sync(~0U, word, distance);
    value = combine(value, other.value(value));
  }
  return value;
}

/// The block has whole warps.
struct cuda_team {
  static constexpr int width = 8;

  __device__ i64 first() const { return i64{threadIdx.x} * width; }
  __device__ i64 step() const { return i64{blockDim.x} * width; }
  __device__ bool leader() const { return threadIdx.x == 0; }

  /// A block-wide all-reduce, and a barrier. All threads get the same bits.
  template <class V, class Combine>
  __device__ V reduce(V value, Combine combine) const {
    __shared__ words_of<V> of_warp[warp_size];
    value = reduce_to_first_lane(value, combine);
    if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size] = words_of<V>::from(value);
    __syncthreads();
    value = of_warp[0].value(value);
    for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp)
      value = combine(value, of_warp[warp].value(value));
    __syncthreads();  // before the next call overwrites them
    return value;
  }

  template <class V = float>
  __device__ pack<V, width> load(view from, i64 count, std::type_identity_t<V> fill = 0,
                                 i64 stride = 1) const {
    if (whole<V>(from, count, stride)) {
      if (from.type == dtype_of<V>) return load_whole<V, V>(from);
      if constexpr (std::is_same_v<V, float>) {
        if (from.type == dtype::bf16) return load_whole<V, bf16>(from);
        if (from.type == dtype::f16) return load_whole<V, f16>(from);
      }
    }
    return load_lanes<V>(from, lanes_of(count), fill, stride);
  }

  template <class V>
  __device__ V element(view from) const {
    return from.type == dtype_of<V> ? *from.as<V>() : converted_element<V>(from);
  }

  template <class V>
  __device__ void store(view to, i64 count, const pack<V, width>& values, i64 stride = 1) const {
    if (whole<V>(to, count, stride)) {
      if (to.type == dtype_of<V>) return store_whole<V>(to, values);
      if constexpr (std::is_same_v<V, float>) {
        if (to.type == dtype::bf16) return store_whole<bf16>(to, values);
        if (to.type == dtype::f16) return store_whole<f16>(to, values);
      }
    }
    store_lanes(to, lanes_of(count), values, stride);
  }

 protected:
  template <class V, class T>
  __device__ static pack<V, width> load_whole(view from) {
    const auto raw = generate<accesses<T>>([&](int i) { return from.as<access<T>>()[i]; });
    return each([](T value) { return convert<V>(value); }, same_bits<pack<T, width>>(raw));
  }

 private:
  /// The widest access that a pack of `T` fills.
  template <class T>
  using access = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  template <class T>
  static constexpr int accesses = width * sizeof(T) / sizeof(access<T>);

  template <class V>
  __device__ static bool whole(view at, i64 count, i64 stride) {
    return count >= width && stride == 1 &&
           reinterpret_cast<std::uintptr_t>(at.data) % sizeof(access<V>) == 0;
  }

  __device__ static int lanes_of(i64 count) {
    return static_cast<int>(larger<i64>(0, smaller<i64>(count, width)));
  }

  template <class T, class V>
  __device__ static void store_whole(view to, const pack<V, width>& values) {
    const auto raw = same_bits<pack<access<T>, accesses<T>>>(
        each([](V value) { return convert<T>(value); }, values));
    BERTH_UNROLL
    for (int i = 0; i < accesses<T>; ++i) to.as<access<T>>()[i] = raw[i];
  }

  // Tails, strides, unaligned rows and the rarer types: compiled once, not into every access.
  template <class V>
  [[gnu::noinline]] __device__ static pack<V, width> load_lanes(view from, int count, V fill,
                                                                i64 stride) {
    return from.visit([&](const auto* typed) {
      return generate<width>(
          [&](int lane) { return lane < count ? convert<V>(typed[lane * stride]) : fill; });
    });
  }

  template <class V>
  [[gnu::noinline]] __device__ static void store_lanes(view to, int count, pack<V, width> values,
                                                       i64 stride) {
    to.visit([&](auto* typed) {
      BERTH_UNROLL
      for (int lane = 0; lane < width; ++lane) {
        if (lane < count)
          typed[lane * stride] = convert<std::remove_pointer_t<decltype(typed)>>(values[lane]);
      }
    });
  }

  template <class V>
  [[gnu::noinline]] __device__ static V converted_element(view from) {
    return from.get<V>(0);
  }
};

}  // namespace berth::detail
