// The team of a loop that is compiled for one 16-bit element type (see detail/backend/kernel.hpp).
#pragma once

#include <berth/detail/backend/cuda/team.cuh>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <optional>

namespace berth::detail {

/// Two values in a 16-bit type. Converting them together halves the instructions.
template <class T>
__device__ u32 in_pair(float low, float high) {
  if constexpr (std::is_same_v<T, bf16>)
    return same_bits<u32>(__floats2bfloat162_rn(low, high));
  else
    return same_bits<u32>(__floats2half2_rn(low, high));
}

template <class T>
__device__ pack<u32, 4> in_pairs(const pack<float, 8>& v) {
  return generate<4>([&](int i) { return in_pair<T>(v[2 * i], v[2 * i + 1]); });
}

/// Stores eight values in 16-byte accesses.
template <class T>
__device__ void store_eight(T* to, const pack<float, 8>& v) {
  if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = same_bits<uint4>(in_pairs<T>(v));
  }
}

template <class Kernel>
concept ListsOperands = requires(Kernel kernel, void (*f)(view&, i64)) { kernel.list_operands(f); };

/// Views of `T` hold whole, aligned packs. With no other case to test for, the compiler can put a
/// thread's loads in flight together.
template <class T>
struct typed_team : cuda_team {
  /// A copy of `kernel` in which its operands' type is a constant, so that tests of it fold away.
  template <class Kernel>
  __device__ static Kernel specialized(Kernel kernel) {
    kernel.list_operands([](view& operand, i64) { operand.type = dtype_of<T>; });
    return kernel;
  }

  template <class V = float>
  __device__ pack<V, width> load(view from, i64 count, std::type_identity_t<V> fill = 0,
                                 i64 stride = 1) const {
    if (from.type != dtype_of<T>) return cuda_team::load<V>(from, count, fill, stride);
    return count > 0 ? load_whole<V, T>(from) : generate<width>([fill](int) { return fill; });
  }

  template <class V>
  __device__ V element(view from) const {
    return from.get<V>(0);
  }

  __device__ void store(view to, i64 count, const pack<float, width>& values,
                        i64 stride = 1) const {
    if (to.type != dtype_of<T>) return cuda_team::store(to, count, values, stride);
    store_eight(to.as<T>(), values);
  }
};

/// The element type, if the kernel's operands all have one and hold whole, aligned packs.
struct uniform_operands {
  template <ListsOperands Kernel>
  static std::optional<dtype> type_in(Kernel kernel) {
    uniform_operands found{.fits = kernel.extent().columns % cuda_team::width == 0};
    kernel.list_operands(visitor{&found});
    return found.fits && found.any ? std::optional(found.type) : std::nullopt;
  }

  struct visitor {
    BERTH_HOST_DEVICE void operator()(const view& operand, i64 distances) const {
      if (!operand) return;
      found->fits = found->fits && (!found->any || operand.type == found->type) &&
                    distances % cuda_team::width == 0 &&
                    reinterpret_cast<std::uintptr_t>(operand.data) % sizeof(uint4) == 0;
      found->any = true;
      found->type = operand.type;
    }

    uniform_operands* found;
  };

  bool fits = true, any = false;
  dtype type = dtype::f32;
};

}  // namespace berth::detail
