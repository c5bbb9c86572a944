// A warp's GEMM on the tensor cores (mma.sync). Only code for a GPU has the bodies, and the
// simulator has its own.
#pragma once

#include <berth/detail/math/pack.hpp>

#include <cuda_runtime.h>

namespace berth::detail {

/// d += a b' for a of [16, 16] and b of [8, 16]. All lanes of the warp call it. With g = lane / 4
/// and t = lane % 4, a word holds two adjacent columns:
///
///   a[i]   row g + i % 2 * 8, from column 2 t + i / 2 * 8
///   b[i]   row g, from column 2 t + i * 8
///   d[i]   row g + i / 2 * 8, column 2 t + i % 2
///
/// The first argument names the elements' type. bf16 needs capability 80.
#ifndef __CUDA_ARCH__

__device__ void warp_multiply(bf16, pack<float, 4>& d, pack<u32, 4> a, pack<u32, 2> b);
__device__ void warp_multiply(f16, pack<float, 4>& d, pack<u32, 4> a, pack<u32, 2> b);

/// ldmatrix: four 8 x 8 matrices from shared memory, as such words. Lane 8 i + r gives the address
/// of row r of matrix i.
__device__ pack<u32, 4> load_fragments(const void* row, bool transposed);

#else

__device__ __forceinline__ pack<u32, 4> load_fragments(const void* row, bool transposed) {
  const auto address = static_cast<u32>(__cvta_generic_to_shared(row));
  pack<u32, 4> out;
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  }
  return out;
}

__device__ __forceinline__ void warp_multiply(bf16, pack<float, 4>& d, pack<u32, 4> a,
                                              pack<u32, 2> b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __trap();
#endif
}

__device__ __forceinline__ void warp_multiply(f16, pack<float, 4>& d, pack<u32, 4> a,
                                              pack<u32, 2> b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  // sm_75 takes eight columns at a time.
  BERTH_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

#endif

}  // namespace berth::detail
