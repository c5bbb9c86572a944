// Hopper's asynchronous instructions, one function each, and TMA's tensor maps. Only code for
// sm_90a has the instructions' bodies.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/base/detail/view.hpp>
#include <berth/detail/backend/cuda/guard.cuh>

#include <cuda.h>
#include <cuda_runtime.h>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include <cuda/ptx>
#endif

namespace berth::detail::hopper {

#ifndef __CUDA_ARCH_FEAT_SM90_ALL

/// The block's dynamic shared memory, aligned to the 1024 bytes after which a swizzle repeats.
__device__ void* swizzled_shared();
__device__ u32 shared_address(const void* shared);

// mbarriers. A phase ends when all arrivals and all expected bytes have come.

__device__ void init_barrier(u64& barrier, u32 arrivals);
/// Lets the cluster use this thread's new barriers, from the cluster's next sync on.
__device__ void publish_barriers();
__device__ void arrive_expecting(u64& barrier, u32 bytes);
/// Arrives at the barrier that block `rank` of the cluster has in the same place.
__device__ void arrive_in_block(u64& barrier, u32 rank);
/// Returns once the current phase has the other parity.
__device__ void wait(u64& barrier, u32 parity);

// TMA copies of a tensor map's box, which starts at `corner`: x is the column, and y the row.
// Beyond the tensor's edges a load gives zeros, and a store writes nothing.

/// The box's bytes count toward `barrier` when they have landed.
__device__ void load_box(void* to, const CUtensorMap& map, int2 corner, u64& barrier);
/// Like `load_box`, into each block whose rank is a bit of `blocks`, at the same addresses.
__device__ void multicast_box(void* to, const CUtensorMap& map, int2 corner, u64& barrier,
                              std::uint16_t blocks);
/// Each thread that wrote shared memory calls it before a store reads that memory.
__device__ void fence_for_stores();
__device__ void store_box(const CUtensorMap& map, int2 corner, const void* from);
/// Commits this thread's stores since the last commit as a group.
__device__ void commit_stores();
/// Waits until all but the latest `Pending` groups have read their shared memory.
template <int Pending>
__device__ void await_store_reads();
/// Waits until all groups have been written.
__device__ void await_stores();

// wgmma. The 128 threads of a warpgroup make each call together.

/// Must come between any other use of the accumulators and a wgmma.
__device__ void fence_accumulators();
/// Starts d = a b', or adds that to d. `a` describes [64, 16] bf16 in shared memory, and `b`
/// [256, 16]. Lane l of warp w has in d[i] row 16 w + l / 4 + i / 2 % 2 * 8, and column
/// i / 4 * 8 + l % 4 * 2 + i % 2.
__device__ void multiply(float (&d)[128], u64 a, u64 b, int accumulate);
/// Commits the wgmmas since the last commit as a group.
__device__ void commit_wgmma();
/// Waits for all but the latest `Pending` groups.
template <int Pending>
__device__ void await_wgmma();
/// Waits for all groups, after which `d` may be read.
__device__ void await_accumulators(float (&d)[128]);

/// setmaxnreg: a warpgroup releases registers down to `Count` per thread, or waits to get that
/// many.
template <int Count>
__device__ void shrink_registers();
template <int Count>
__device__ void grow_registers();

/// Subnormal results are 0.
__device__ float power_of_two(float x);

#else

namespace ptx = ::cuda::ptx;

__device__ __forceinline__ void* swizzled_shared() {
  extern __shared__ __align__(1024) char swizzled_bytes[];
  return swizzled_bytes;
}

__device__ __forceinline__ u32 shared_address(const void* shared) {
  return static_cast<u32>(__cvta_generic_to_shared(shared));
}

__device__ __forceinline__ void init_barrier(u64& barrier, u32 arrivals) {
  ptx::mbarrier_init(&barrier, arrivals);
}

__device__ __forceinline__ void publish_barriers() {
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

__device__ __forceinline__ void arrive_expecting(u64& barrier, u32 bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                 bytes);
}

__device__ __forceinline__ void arrive_in_block(u64& barrier, u32 rank) {
  asm volatile(
      "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

__device__ __forceinline__ void wait(u64& barrier, u32 parity) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity)) {
  }
}

__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, int2 corner,
                                         u64& barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, {corner.x, corner.y},
                            &barrier);
}

__device__ __forceinline__ void multicast_box(void* to, const CUtensorMap& map, int2 corner,
                                              u64& barrier, std::uint16_t blocks) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, {corner.x, corner.y},
                            &barrier, blocks);
}

__device__ __forceinline__ void fence_for_stores() { ptx::fence_proxy_async(ptx::space_shared); }

__device__ __forceinline__ void store_box(const CUtensorMap& map, int2 corner, const void* from) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {corner.x, corner.y}, from);
}

__device__ __forceinline__ void commit_stores() { ptx::cp_async_bulk_commit_group(); }

template <int Pending>
__device__ __forceinline__ void await_store_reads() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<Pending>{});
}

__device__ __forceinline__ void await_stores() { ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{}); }

__device__ __forceinline__ void fence_accumulators() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// An asm statement names each of its 128 accumulators, which only a macro can abbreviate.
#define BERTH_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BERTH_D16(i) BERTH_D4(i), BERTH_D4(i + 4), BERTH_D4(i + 8), BERTH_D4(i + 12)
#define BERTH_D64(i) BERTH_D16(i), BERTH_D16(i + 16), BERTH_D16(i + 32), BERTH_D16(i + 48)

__device__ __forceinline__ void multiply(float (&d)[128], u64 a, u64 b, int accumulate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
      "}, %128, %129, p, 1, 1, 0, 0;}"
      : BERTH_D64(0), BERTH_D64(64)
      : "l"(a), "l"(b), "r"(accumulate));
}

// Naming the accumulators keeps the compiler from moving their reads above the wait.
__device__ __forceinline__ void await_accumulators(float (&d)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : BERTH_D64(0), BERTH_D64(64)::"memory");
}

#undef BERTH_D64
#undef BERTH_D16
#undef BERTH_D4

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ __forceinline__ void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

__device__ __forceinline__ float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

#endif

/// Null if the driver is too old.
inline auto* tensor_map_encoder() {
  static auto* const found =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return found;
}

/// For bf16 whose rows are aligned to 16 bytes. A box has 64 columns, and lies in shared memory
/// with the 128-byte swizzle.
inline CUtensorMap tensor_map(const cuda_gpu& gpu, const matrix_view& x, i64 rows, i64 columns,
                              cuuint32_t box_rows) {
  CUtensorMap map{};
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride[] = {static_cast<cuuint64_t>(x.stride) * sizeof(bf16)};
  const cuuint32_t box[] = {64, box_rows}, ones[] = {1, 1};
  gpu.call("cuTensorMapEncodeTiled", [&] {
    const CUresult status =
        tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.first.data, size, stride,
                             box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return static_cast<cudaError_t>(status);  // driver and runtime share error numbers
  });
  return map;
}

}  // namespace berth::detail::hopper
