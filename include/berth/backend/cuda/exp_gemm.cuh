// `exp_gemm_kernel` on Hopper's tensor cores: E = exp(scale X W' - offset) in bf16, with each
// tile's row sums and peaks, from one GEMM's epilogue. Only sm_90a has the body.
//
// Tiles may hang over every edge: TMA reads zeros there, and writes nothing.
#pragma once

#include <berth/backend/cuda/skeleton.cuh>
#include <berth/backend/kernels/epilogue.hpp>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include <cuda/ptx>
#endif

namespace berth::detail::exp_gemm {

inline constexpr int tile_m = 128, tile_n = epilogue_tile, tile_k = 64, stages = 4;
/// Pairs of row tiles that sweep the vocabulary together, so that X stays in L2.
inline constexpr int band = 8;
/// A producer warpgroup and two consumers, which share out their registers as 40, 232 and 232.
inline constexpr int threads = 384, registers = 168;

struct alignas(1024) shared_memory {
  bf16 x[stages][tile_m * tile_k], w[stages][tile_n * tile_k];
  bf16 out[8][2][16 * 64];  ///< two staging buffers for each consumer warp
  u64 full[stages], empty[stages];
};

struct arguments {
  CUtensorMap x, w, e;
  exp_gemm_kernel job;
  int rows, columns, depth, first_column;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace ptx = ::cuda::ptx;

__device__ inline u32 address(const void* shared) {
  return static_cast<u32>(__cvta_generic_to_shared(shared));
}

__device__ inline void wait(u64& barrier, u32 parity) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, parity)) {
  }
}

/// K-major, 128-byte swizzle, 1024 bytes between groups of eight rows.
__device__ inline u64 descriptor(const bf16* tile) {
  return (address(tile) & 0x3FFFF) >> 4 | 1ULL << 16 | 64ULL << 32 | 1ULL << 62;
}

// An asm statement names each of its 128 accumulators, which only a macro can abbreviate.
#define BERTH_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BERTH_D16(i) BERTH_D4(i), BERTH_D4(i + 4), BERTH_D4(i + 8), BERTH_D4(i + 12)
#define BERTH_D64(i) BERTH_D16(i), BERTH_D16(i + 16), BERTH_D16(i + 32), BERTH_D16(i + 48)

__device__ __forceinline__ void multiply(float (&d)[128], u64 x, u64 w, int accumulate) {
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
      : "l"(x), "l"(w), "r"(accumulate));
}

__device__ __forceinline__ void await_products(float (&d)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : BERTH_D64(0), BERTH_D64(64)::"memory");
}

#undef BERTH_D64
#undef BERTH_D16
#undef BERTH_D4

/// The order of the tiles. The two blocks of a cluster take neighbouring row tiles.
struct schedule {
  int pairs, column_tiles, steps, half;

  __device__ explicit schedule(const arguments& a)
      : pairs((a.rows + 2 * tile_m - 1) / (2 * tile_m)),
        column_tiles((a.columns + tile_n - 1) / tile_n),
        steps((a.depth + tile_k - 1) / tile_k),
        half(blockIdx.x % 2) {}

  __device__ int tiles() const { return pairs * column_tiles; }

  /// The first row and column.
  __device__ int2 locate(int tile) const {
    const int first = tile / (band * column_tiles) * band;
    const int height = min(band, pairs - first);
    const int rest = tile - first * column_tiles;
    return {((first + rest % height) * 2 + half) * tile_m, rest / height * tile_n};
  }
};

/// One thread. Each block loads its own X, and half of W's tile for both blocks.
__device__ __forceinline__ void produce(const arguments& a, const schedule& plan,
                                        shared_memory& s) {
  u32 count = 0;
  for (int tile = blockIdx.x / 2; tile < plan.tiles(); tile += gridDim.x / 2) {
    const auto [row, column] = plan.locate(tile);
    for (int k = 0; k < plan.steps; ++k, ++count) {
      const int i = count % stages;
      wait(s.empty[i], (count / stages & 1) ^ 1);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     &s.full[i], sizeof s.x[0] + sizeof s.w[0]);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, s.x[i], &a.x,
                                {k * tile_k, row}, &s.full[i]);
      ptx::cp_async_bulk_tensor(
          ptx::space_cluster, ptx::space_global, s.w[i] + plan.half * 128 * tile_k, &a.w,
          {k * tile_k, column + plan.half * 128}, &s.full[i], std::uint16_t{3});
    }
  }
}

/// Eight warps, with 16 rows of the tile each.
__device__ __forceinline__ void consume(const arguments& a, const schedule& plan,
                                        shared_memory& s) {
  const epilogue_chunk& chunk = a.job.chunk;
  const int warp = threadIdx.x / 32 - 4, lane = threadIdx.x % 32;
  const float slope = chunk.scale * log2_e;
  const auto release = [&](u32 step) {  // tells both blocks' producers
    if (threadIdx.x % 128 < 2) {
      asm volatile(
          "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1;"
          "mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(address(&s.empty[step % stages])),
          "r"(lane)
          : "memory");
    }
  };
  u32 count = 0;
  float d[128];
  for (int tile = blockIdx.x / 2; tile < plan.tiles(); tile += gridDim.x / 2) {
    const auto [row, column] = plan.locate(tile);
    // d[i] is row my_row + 8 * (i / 2 % 2), column my_column + i / 4 * 8 + i % 2.
    const int my_row = row + warp * 16 + lane / 4, my_column = column + lane % 4 * 2;
    float offset[2];
    int label[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int inside = min(my_row + 8 * r, a.rows - 1);
      offset[r] = chunk.offsets[inside];
      label[r] = chunk.labels[inside] - a.first_column - my_column;
    }

    for (int k = 0; k < plan.steps; ++k, ++count) {
      const int i = count % stages;
      wait(s.full[i], count / stages & 1);
      const u64 x = descriptor(s.x[i] + warp / 4 * 64 * tile_k), w = descriptor(s.w[i]);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int j = 0; j < tile_k / 16; ++j) multiply(d, x + 2 * j, w + 2 * j, k + j > 0);
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::
                       : "memory");
      if (k > 0) release(count - 1);
    }
    await_products(d);
    release(count - 1);

    if (u32(label[0]) < tile_n || u32(label[1]) < tile_n || column + tile_n > a.columns) {
#pragma unroll
      for (int i = 0; i < 128; ++i) {
        const int c = i / 4 * 8 + i % 2;
        if (c == label[i / 2 % 2] || c >= a.columns - my_column) d[i] = -infinity;
      }
    }
    const float shift[2] = {-offset[0] * log2_e, -offset[1] * log2_e};
    float sum[2] = {}, peak[2] = {-infinity, -infinity};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      bf16* out = s.out[warp][part % 2];
      if (lane == 0) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<1>{});
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        float e[2];
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          const float z = d[part * 32 + 2 * j + c];
          asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e[c]) : "f"(fmaf(z, slope, shift[j % 2])));
          peak[j % 2] = fmaxf(peak[j % 2], z);
        }
        sum[j % 2] += e[0] + e[1];
        // TMA's 128-byte swizzle: a row's 16-byte pieces are permuted by the row's low three bits.
        bf16* pair = out + (lane / 4 + j % 2 * 8) * 64 + (j / 2 ^ lane / 4) * 8 + lane % 4 * 2;
        *reinterpret_cast<__nv_bfloat162*>(pair) = __floats2bfloat162_rn(e[0], e[1]);
      }
      ptx::fence_proxy_async(ptx::space_shared);
      __syncwarp();
      if (lane == 0) {
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &a.e,
                                  {column + part * 64, row + warp * 16}, out);
        ptx::cp_async_bulk_commit_group();
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int distance = 1; distance <= 2; distance *= 2) {
        sum[r] += __shfl_xor_sync(~0U, sum[r], distance);
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0U, peak[r], distance));
      }
      if (lane % 4 == 0 && my_row + 8 * r < a.rows) {
        const i64 item = i64{column / tile_n} * a.rows + my_row + 8 * r;
        chunk.sums[i64{a.first_column / tile_n} * a.rows + item] = sum[r];
        chunk.peaks[item] = peak[r] * chunk.scale - offset[r];
      }
    }
  }
  if (lane == 0) ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
}

#endif

/// Persistent, in clusters of two. A template, since a kernel cannot be inline.
template <class Arguments>
__global__ void __launch_bounds__(threads, 1)
    kernel([[maybe_unused]] const __grid_constant__ Arguments a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (a.job.idle()) return;  // the whole grid leaves, so no barrier waits for it
  extern __shared__ __align__(1024) char raw[];
  auto& s = *reinterpret_cast<shared_memory*>(raw);
  const schedule plan(a);
  if (threadIdx.x == 0) {
    for (int i = 0; i < stages; ++i) {
      ptx::mbarrier_init(&s.full[i], 1);
      ptx::mbarrier_init(&s.empty[i], 4);  // two consumers in each of two blocks
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  cooperative_groups::this_cluster().sync();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) produce(a, plan, s);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(a, plan, s);
  }
  __syncwarp();
  cooperative_groups::this_cluster().sync();  // no block leaves while the other may signal it
#endif
}

inline auto* encoder() {
  static auto* const found =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return found;
}

/// CUDA does not tell sm_90a's code from sm_90's, but the register count tells the body from the
/// empty kernel. With fewer registers, as under -maxrregcount, the consumers would wait for ever.
inline bool runs_on(cuda_device& target) {
  if (!compiled_for(target, kernel<arguments>, 90)) return false;
  cudaFuncAttributes found{};
  target.card().call("cudaFuncGetAttributes", [&] {
    return cudaFuncGetAttributes(&found, reinterpret_cast<const void*>(kernel<arguments>));
  });
  return found.numRegs == registers && encoder() != nullptr;
}

/// The scale is positive, so that a masked -inf stays one.
inline bool takes(const matrix_view& hidden, const matrix_view& weight, i64 depth, float scale) {
  const auto fits = [depth](const matrix_view& x) {
    return x.first.type == dtype::bf16 && x.stride % 8 == 0 && x.stride >= depth &&
           reinterpret_cast<std::uintptr_t>(x.first.data) % 16 == 0;
  };
  return depth > 0 && depth <= 1 << 30 && scale > 0 && fits(hidden) && fits(weight);
}

inline void answer(cuda_device& target, const exp_gemm_query& query) {
  *query.available = takes(query.hidden, query.weight, query.depth, query.scale) && runs_on(target);
}

inline CUtensorMap tensor_map(const cuda_card& card, const matrix_view& x, i64 rows, i64 columns,
                              cuuint32_t box_rows) {
  CUtensorMap map{};
  const cuuint64_t size[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride[] = {static_cast<cuuint64_t>(x.stride) * sizeof(bf16)};
  const cuuint32_t box[] = {64, box_rows}, ones[] = {1, 1};
  card.call("cuTensorMapEncodeTiled", [&] {
    const CUresult status =
        encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.first.data, size, stride, box, ones,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return static_cast<cudaError_t>(status);  // the two lists number their errors alike
  });
  return map;
}

/// Returns false for what only the portable kernel takes.
inline bool launch(cuda_device& target, const exp_gemm_kernel& job) {
  const epilogue_chunk& chunk = job.chunk;
  if (!takes(chunk.hidden, chunk.weight, chunk.depth, chunk.scale) || !runs_on(target))
    return false;
  const matrix_view slab{chunk.weight.row(job.first_column), chunk.weight.stride};
  const arguments a{tensor_map(target.card(), chunk.hidden, chunk.rows, chunk.depth, tile_m),
                    tensor_map(target.card(), slab, job.columns, chunk.depth, tile_n / 2),
                    tensor_map(target.card(), chunk.e, chunk.rows, job.columns, 16),
                    job,
                    static_cast<int>(chunk.rows),
                    static_cast<int>(job.columns),
                    static_cast<int>(chunk.depth),
                    static_cast<int>(job.first_column)};
  const i64 tiles = divide_up(chunk.rows, i64{2} * tile_m) * divide_up(job.columns, tile_n);
  const i64 clusters = smaller<i64>(tiles, target.properties().multiProcessorCount / 2);
  launch_kernel(target, kernel<arguments>, {2 * clusters, threads, sizeof(shared_memory), 2}, a);
  return true;
}

}  // namespace berth::detail::exp_gemm
