// `exp_gemm_kernel` on Hopper's tensor cores: E = exp(scale X W' - offset) in bf16, with each
// tile's row sums and peaks, from one GEMM's epilogue. Only sm_90a has the kernel's body.
//
// Tiles may cross any edge of a matrix: TMA reads zeros there, and writes nothing.
#pragma once

#include <berth/detail/backend/cuda/hopper.cuh>
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/kernels/epilogue.hpp>

#include <cooperative_groups.h>
#include <cuda_bf16.h>

namespace berth::detail::exp_gemm {

inline constexpr int tile_m = 128, tile_n = epilogue_tile, tile_k = 64, stages = 4;
/// Pairs of row tiles that sweep the vocabulary together, so that X stays in L2.
inline constexpr int band = 8;
/// A producer warpgroup and two consumers, with 40, 232 and 232 registers per thread.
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

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)

/// K-major, 128-byte swizzle, 1024 bytes between groups of eight rows.
__device__ inline u64 descriptor(const bf16* tile) {
  return (hopper::shared_address(tile) & 0x3FFFF) >> 4 | 1ULL << 16 | 64ULL << 32 | 1ULL << 62;
}

/// The order of the tiles. The two blocks of a cluster take neighbouring row tiles.
struct schedule {
  int pairs, column_tiles, steps, half;

  __device__ explicit schedule(const arguments& a)
      : pairs((a.rows + 2 * tile_m - 1) / (2 * tile_m)),
        column_tiles((a.columns + tile_n - 1) / tile_n),
        steps((a.depth + tile_k - 1) / tile_k),
        half(static_cast<int>(blockIdx.x % 2)) {}

  __device__ int tiles() const { return pairs * column_tiles; }
  __device__ static int first_tile() { return static_cast<int>(blockIdx.x / 2); }
  __device__ static int clusters() { return static_cast<int>(gridDim.x / 2); }

  /// The first row and column.
  __device__ int2 locate(int tile) const {
    const int first = tile / (band * column_tiles) * band;
    const int height = smaller(band, pairs - first);
    const int rest = tile - first * column_tiles;
    return {((first + rest % height) * 2 + half) * tile_m, rest / height * tile_n};
  }
};

/// The producer, one thread. Each block loads its own X, and multicasts half of W's tile.
__device__ __forceinline__ void produce(const arguments& a, const schedule& plan,
                                        shared_memory& s) {
  u32 count = 0;
  for (int tile = schedule::first_tile(); tile < plan.tiles(); tile += schedule::clusters()) {
    const auto [row, column] = plan.locate(tile);
    for (int k = 0; k < plan.steps; ++k, ++count) {
      const u32 i = count % stages;
      hopper::wait(s.empty[i], (count / stages & 1) ^ 1);
      hopper::arrive_expecting(s.full[i], sizeof s.x[0] + sizeof s.w[0]);
      hopper::load_box(s.x[i], a.x, {k * tile_k, row}, s.full[i]);
      const int own_half = plan.half * 128 * tile_k;
      hopper::multicast_box(s.w[i] + own_half, a.w, {k * tile_k, column + plan.half * 128},
                            s.full[i], 0b11);
    }
  }
}

/// The consumers: eight warps, with 16 rows of the tile each.
__device__ __forceinline__ void consume(const arguments& a, const schedule& plan,
                                        shared_memory& s) {
  const epilogue_chunk& chunk = a.job.chunk;
  const int warp = static_cast<int>(threadIdx.x / 32) - 4;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const float slope = chunk.scale * log2_e;
  const auto release = [&](u32 step) {  // tells both blocks' producers
    if (threadIdx.x % 128 < 2) hopper::arrive_in_block(s.empty[step % stages], threadIdx.x % 32);
  };
  u32 count = 0;
  float d[128];
  for (int tile = schedule::first_tile(); tile < plan.tiles(); tile += schedule::clusters()) {
    const auto [row, column] = plan.locate(tile);
    // d[i] is row my_row + 8 * (i / 2 % 2), column my_column + i / 4 * 8 + i % 2.
    const int my_row = row + warp * 16 + lane / 4, my_column = column + lane % 4 * 2;
    float offset[2];
    int label[2];
    BERTH_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int inside = smaller(my_row + 8 * r, a.rows - 1);
      offset[r] = chunk.offsets[inside];
      label[r] = chunk.labels[inside] - a.first_column - my_column;
    }

    for (int k = 0; k < plan.steps; ++k, ++count) {
      const u32 i = count % stages;
      hopper::wait(s.full[i], count / stages & 1);
      const int own_rows = warp / 4 * 64 * tile_k;  // where the warpgroup's 64 start in X's tile
      const u64 x = descriptor(s.x[i] + own_rows), w = descriptor(s.w[i]);
      hopper::fence_accumulators();
      BERTH_UNROLL
      for (int j = 0; j < tile_k / 16; ++j) {
        const auto ahead = static_cast<u32>(2 * j);  // a descriptor counts in 16 bytes
        hopper::multiply(d, x + ahead, w + ahead, k + j > 0);
      }
      hopper::commit_wgmma();
      hopper::await_wgmma<1>();
      if (k > 0) release(count - 1);
    }
    hopper::await_accumulators(d);
    release(count - 1);

    if (u32(label[0]) < tile_n || u32(label[1]) < tile_n || column + tile_n > a.columns) {
      BERTH_UNROLL
      for (int i = 0; i < 128; ++i) {
        const int c = i / 4 * 8 + i % 2;
        if (c == label[i / 2 % 2] || c >= a.columns - my_column) d[i] = -infinity;
      }
    }
    const float shift[2] = {-offset[0] * log2_e, -offset[1] * log2_e};
    float sum[2] = {}, peak[2] = {-infinity, -infinity};
    BERTH_UNROLL
    for (int part = 0; part < 4; ++part) {
      bf16* out = s.out[warp][part % 2];
      if (lane == 0) hopper::await_store_reads<1>();
      __syncwarp();
      BERTH_UNROLL
      for (int j = 0; j < 16; ++j) {
        float e[2];
        BERTH_UNROLL
        for (int c = 0; c < 2; ++c) {
          const float z = d[part * 32 + 2 * j + c];
          e[c] = hopper::power_of_two(fmaf(z, slope, shift[j % 2]));
          peak[j % 2] = fmaxf(peak[j % 2], z);
        }
        sum[j % 2] += e[0] + e[1];
        // TMA's 128-byte swizzle: a row's 16-byte pieces are permuted by the row's low three bits.
        const int at = (lane / 4 + j % 2 * 8) * 64 + (j / 2 ^ lane / 4) * 8 + lane % 4 * 2;
        *reinterpret_cast<__nv_bfloat162*>(out + at) = __floats2bfloat162_rn(e[0], e[1]);
      }
      hopper::fence_for_stores();
      __syncwarp();
      if (lane == 0) {
        hopper::store_box(a.e, {column + part * 64, row + warp * 16}, out);
        hopper::commit_stores();
      }
    }
    BERTH_UNROLL
    for (int r = 0; r < 2; ++r) {
      BERTH_UNROLL
      for (int distance = 1; distance <= 2; distance *= 2) {
        sum[r] += __shfl_xor_sync(~0U, sum[r], distance);
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0U, peak[r], distance));
      }
      if (lane % 4 == 0 && my_row + 8 * r < a.rows) {
        const i64 item = i64{column / tile_n} * a.rows + my_row + i64{8} * r;
        chunk.sums[i64{a.first_column / tile_n} * a.rows + item] = sum[r];
        chunk.peaks[item] = peak[r] * chunk.scale - offset[r];
      }
    }
  }
  if (lane == 0) hopper::await_stores();
}

#endif

/// Persistent, in clusters of two. A template, since a kernel cannot be inline.
template <class Arguments>
__global__ void __launch_bounds__(threads, 1)
    kernel([[maybe_unused]] const __grid_constant__ Arguments a) {
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
  if (a.job.idle()) return;  // the whole grid leaves, so no barrier waits for it
  auto& s = *static_cast<shared_memory*>(hopper::swizzled_shared());
  const schedule plan(a);
  if (threadIdx.x == 0) {
    for (int i = 0; i < stages; ++i) {
      hopper::init_barrier(s.full[i], 1);
      hopper::init_barrier(s.empty[i], 4);  // two consumers in each of two blocks
    }
    hopper::publish_barriers();
  }
  cooperative_groups::this_cluster().sync();
  if (threadIdx.x < 128) {
    hopper::shrink_registers<40>();
    if (threadIdx.x == 0) produce(a, plan, s);
  } else {
    hopper::grow_registers<232>();
    consume(a, plan, s);
  }
  __syncwarp();
  cooperative_groups::this_cluster().sync();  // no block leaves while the other may signal it
#endif
}

/// Whether the kernel has its body. CUDA reports sm_90a's code as sm_90, but the register count
/// tells them apart. With fewer registers, as under -maxrregcount, the consumers would deadlock.
inline bool runs_on(cuda_device& target) {
  if (!compiled_for(target, kernel<arguments>, 90)) return false;
  cudaFuncAttributes found{};
  target.gpu().call("cudaFuncGetAttributes", [&] {
    return cudaFuncGetAttributes(&found, reinterpret_cast<const void*>(kernel<arguments>));
  });
  return found.numRegs == registers && hopper::tensor_map_encoder() != nullptr;
}

/// The scale must be positive, so that a masked -inf stays -inf.
inline bool takes(const matrix_view& hidden, const matrix_view& weight, i64 depth, float scale) {
  const auto fits = [depth](const matrix_view& x) {
    return x.first.type == dtype::bf16 && x.stride % 8 == 0 && x.stride >= depth &&
           reinterpret_cast<std::uintptr_t>(x.first.data) % 16 == 0;
  };
  return depth > 0 && depth <= 1 << 30 && scale > 0 && fits(hidden) && fits(weight);
}

inline bool answer(device& target, const exp_gemm_query& query) {
  return takes(query.hidden, query.weight, query.depth, query.scale) &&
         runs_on(static_cast<cuda_device&>(target));
}

/// Returns false to leave unsupported operands to the portable kernel.
inline bool launch(cuda_device& target, const exp_gemm_kernel& job) {
  const epilogue_chunk& chunk = job.chunk;
  if (!takes(chunk.hidden, chunk.weight, chunk.depth, chunk.scale) || !runs_on(target))
    return false;
  using hopper::tensor_map;
  const matrix_view slab{chunk.weight.row(job.first_column), chunk.weight.stride};
  const arguments a{tensor_map(target.gpu(), chunk.hidden, chunk.rows, chunk.depth, tile_m),
                    tensor_map(target.gpu(), slab, job.columns, chunk.depth, tile_n / 2),
                    tensor_map(target.gpu(), chunk.e, chunk.rows, job.columns, 16),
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
