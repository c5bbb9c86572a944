// A thread block as the team of a tile kernel (see detail/backend/tile_kernel.hpp). Each of its
// eight warps holds 16 rows by 32 columns of every accumulator, in the layout of mma.sync.
#pragma once

#include <berth/detail/backend/cuda/mma.cuh>
#include <berth/detail/backend/cuda/skeleton.cuh>
#include <berth/detail/backend/tile_kernel.hpp>

namespace berth::detail {

/// What does not depend on how the team multiplies.
class cuda_tile_team {
 public:
  static constexpr int threads = 256, tile_elements = tile_size * tile_size;
  /// The vectors, the warps' partial sums, and then the tiles. It fits sm_75's 64 KiB.
  static constexpr std::size_t shared_bytes =
      sizeof(float) * (tile_vectors + 4) * tile_size + std::size_t{tile_slots} * tile_elements * 2;

  struct sums {
    pack<pack<float, 4>, 4> of;
    int rows, columns;
  };

  __device__ void clear(sums& x, int rows, int columns) const { x = {{}, rows, columns}; }

  template <class F, class... Others>
  __device__ void update(sums& x, F f, const Others&... others) const {
    each_element(
        [&](int n, int e, int i, int j) { x.of[n][e] = f(i, j, x.of[n][e], others.of[n][e]...); });
  }

  template <class F, class... Tiles>
  __device__ void add_row_sums(float* to, F f, const Tiles&... tiles) const {
    pack<float, 2> own{};
    each_element([&](int n, int e, int i, int j) { own[e / 2] += f(i, j, tiles.of[n][e]...); });
    BERTH_UNROLL
    for (int half = 0; half < 2; ++half) {
      own[half] += __shfl_xor_sync(~0U, own[half], 1);
      own[half] += __shfl_xor_sync(~0U, own[half], 2);
      if (lane() % 4 == 0) partial(warp() / 4)[row_of(2 * half)] = own[half];
    }
    add_partials(to, 2);
  }

  template <class F, class... Tiles>
  __device__ void add_column_sums(float* to, F f, const Tiles&... tiles) const {
    pack<float, 8> own{};
    each_element(
        [&](int n, int e, int i, int j) { own[2 * n + e % 2] += f(i, j, tiles.of[n][e]...); });
    BERTH_UNROLL
    for (int at = 0; at < 8; ++at) {
      BERTH_UNROLL
      for (int distance = 4; distance < warp_size; distance *= 2)
        own[at] += __shfl_xor_sync(~0U, own[at], distance);
      if (lane() < 4) partial(warp() % 4)[column_of(at / 2, at % 2)] = own[at];
    }
    add_partials(to, 4);
  }

  /// Forward substitution in float. A thread holds one column of the inverse in registers.
  __device__ void invert(sums& x) const {
    float* all = tiles<float>();
    spill(all, x);
    pack<float, tile_size> column{};
    if (thread() < tile_size) {
      BERTH_UNROLL
      for (int i = 0; i < tile_size; ++i) {
        if (i >= x.rows) continue;
        pack<float, 4> terms{};
        BERTH_UNROLL
        for (int k = 0; k < i; ++k) terms[k % 4] += all[i * float_stride + k] * column[k];
        column[i] = (i == thread() ? 1.0F : 0.0F) - total(terms);
      }
    }
    __syncthreads();
    if (thread() < tile_size) {
      BERTH_UNROLL
      for (int i = 0; i < tile_size; ++i) all[i * float_stride + thread()] = column[i];
    }
    __syncthreads();
    each_element([&](int n, int e, int i, int j) { x.of[n][e] = all[i * float_stride + j]; });
  }

  __device__ float* vector(int index) const {
    return dynamic_shared<float>() + i64{index} * tile_size;
  }

  template <class F>
  __device__ void each_row(F f) const {
    if (thread() < tile_size) f(thread());
  }

  __device__ bool leader() const { return thread() == 0; }

  __device__ void sync() const {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
  }

 protected:
  /// Of a float tile in shared memory. The padding avoids bank conflicts.
  static constexpr int float_stride = tile_size + 4;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int lane() { return thread() % warp_size; }
  __device__ static int warp() { return thread() / warp_size; }
  __device__ static int first_row() { return warp() % 4 * 16; }
  __device__ static int first_column() { return warp() / 4 * 32; }
  __device__ static int row_of(int e) { return first_row() + lane() / 4 + e / 2 * 8; }
  __device__ static int column_of(int n, int e) {
    return first_column() + 8 * n + lane() % 4 * 2 + e % 2;
  }
  /// Whether the warp's part lies within the extents.
  __device__ static bool takes_part(const sums& x) {
    return first_row() < x.rows && first_column() < x.columns;
  }

  /// Calls `f(n, e, row, column)` for the thread's elements, or for the first of each `Run`.
  template <int Run = 1, class F>
  __device__ static void each_element(F f) {
    int row = row_of(0), column = column_of(0, 0);
#ifdef __CUDA_ARCH__
    // Hoisted out of a kernel's loops, the offsets of all its windows would not fit the registers.
    asm volatile("" : "+r"(row), "+r"(column));
#endif
    BERTH_UNROLL
    for (int n = 0; n < 4; ++n) {
      BERTH_UNROLL
      for (int e = 0; e < 4; e += Run) f(n, e, row + e / 2 * 8, column + 8 * n + e % 2);
    }
  }

  template <class T>
  __device__ T* tiles() const {
    return reinterpret_cast<T*>(partial(4));
  }

  __device__ static void spill(float* to, const sums& x) {
    __syncthreads();
    each_element([&](int n, int e, int i, int j) { to[i * float_stride + j] = x.of[n][e]; });
    __syncthreads();
  }

 private:
  __device__ float* partial(int index) const { return vector(tile_vectors + index); }

  __device__ void add_partials(float* to, int count) const {
    __syncthreads();
    each_row([&](int i) {
      for (int index = 0; index < count; ++index) to[i] += partial(index)[i];
    });
    __syncthreads();
  }
};

/// Multiplies in float on the CUDA cores, and reads global memory in place. It takes any type and
/// alignment.
struct float_tile_team : cuda_tile_team {
  using operand = tile_window;

  __device__ void load(sums& x, const tile_window& from) const {
    x = {loaded(from), from.rows, from.columns};
  }

  __device__ void store(const tile_window& to, const sums& x) const { write(to, x.of); }

  __device__ operand fetch(int /*slot*/, const tile_window& from) const { return from; }

  __device__ operand stage(int slot, const sums& x) const {
    float* to = tiles<float>() + i64{slot} * tile_size * float_stride;
    spill(to, x);
    return {{to, dtype::f32}, float_stride, x.rows, x.columns};
  }

  template <bool TransposeA, bool TransposeB>
  __device__ void multiply(sums& c, const operand& a, const operand& b) const {
    if (takes_part(c)) c.of = with_product<TransposeA, TransposeB>(c.of, a, b);
  }

 private:
  using fragment = pack<pack<float, 4>, 4>;

  __device__ static float element(const tile_window& x, int i, int j) {
    return i < x.rows && j < x.columns ? x.first.number(i * x.stride + j) : 0;
  }

  [[gnu::noinline]] __device__ static fragment loaded(tile_window from) {
    fragment x;
    each_element([&](int n, int e, int i, int j) { x[n][e] = element(from, i, j); });
    return x;
  }

  [[gnu::noinline]] __device__ static void write(tile_window to, fragment x) {
    each_element([&](int n, int e, int i, int j) {
      if (i < to.rows && j < to.columns) to.first.set_number(i * to.stride + j, x[n][e]);
    });
  }

  template <bool TransposeA, bool TransposeB>
  [[gnu::noinline]] __device__ static fragment with_product(fragment c, operand a, operand b) {
    BERTH_NO_UNROLL
    for (int k = 0; k < (TransposeB ? b.columns : b.rows); ++k) {
      const auto left = generate<2>([&](int at) {
        return TransposeA ? element(a, k, row_of(2 * at)) : element(a, row_of(2 * at), k);
      });
      const auto right = generate<8>([&](int at) {
        const int j = column_of(at / 2, at % 2);
        return TransposeB ? element(b, j, k) : element(b, k, j);
      });
      each_element([&](int n, int e, int, int) { c[n][e] += left[e / 2] * right[2 * n + e % 2]; });
    }
    return c;
  }
};

/// Multiplies on the tensor cores. All windows are of `T` or float, with rows of whole, aligned
/// packs.
template <class T>
struct tensor_tile_team : cuda_tile_team {
  struct operand {
    int slot, rows, columns;
  };

  __device__ void load(sums& x, const tile_window& from) const {
    clear(x, from.rows, from.columns);
    each_element<2>([&](int n, int e, int i, int j) {
      if (i >= from.rows || j >= from.columns) return;
      const view at = from.first + (i * from.stride + j);
      const auto pair = at.type == dtype::f32
                            ? same_bits<pack<float, 2>>(*at.as<float2>())
                            : each([](T value) { return static_cast<float>(value); },
                                   same_bits<pack<T, 2>>(*at.as<u32>()));
      x.of[n][e] = pair[0];
      x.of[n][e + 1] = pair[1];
    });
  }

  __device__ void store(const tile_window& to, const sums& x) const {
    each_element<2>([&](int n, int e, int i, int j) {
      if (i >= to.rows || j >= to.columns) return;
      const view at = to.first + (i * to.stride + j);
      if (at.type == dtype::f32)
        *at.as<float2>() = {x.of[n][e], x.of[n][e + 1]};
      else
        *at.as<u32>() = in_pair<T>(x.of[n][e], x.of[n][e + 1]);
    });
  }

  __device__ operand fetch(int slot, const tile_window& from) const {
    BERTH_UNROLL
    for (int first = 0; first < tile_size; first += threads / 8) {
      const int i = first + thread() / 8, j = thread() % 8 * 8;
      const bool inside = i < from.rows && j < from.columns;
      const T* source = from.first.as<T>() + (inside ? i * from.stride + j : 0);
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       static_cast<u32>(__cvta_generic_to_shared(address(slot, i, j)))),
                   "l"(__cvta_generic_to_global(source)), "r"(inside ? 16 : 0)
                   : "memory");
#else
      *reinterpret_cast<uint4*>(address(slot, i, j)) =
          inside ? *reinterpret_cast<const uint4*>(source) : uint4{};
#endif
    }
    return {slot, from.rows, from.columns};
  }

  __device__ operand stage(int slot, const sums& x) const {
    const int own = tile_slots - 1 - slot;
    __syncthreads();
    each_element<2>([&](int n, int e, int i, int j) {
      *reinterpret_cast<u32*>(address(own, i, j)) = in_pair<T>(x.of[n][e], x.of[n][e + 1]);
    });
    __syncthreads();
    return {own, x.rows, x.columns};
  }

  template <bool TransposeA, bool TransposeB>
  __device__ void multiply(sums& c, const operand& a, const operand& b) const {
    if (!takes_part(c)) return;
    const int line = lane() % 8, low = lane() / 8 % 2 * 8, high = lane() / 16 * 8;
    BERTH_UNROLL
    for (int k = 0; k < tile_size; k += 16) {
      if (k >= (TransposeB ? b.columns : b.rows)) break;
      const auto left =
          load_fragments(TransposeA ? address(a.slot, k + high + line, first_row() + low)
                                    : address(a.slot, first_row() + low + line, k + high),
                         TransposeA);
      BERTH_UNROLL
      for (int n = 0; n < 4; n += 2) {
        const int j = first_column() + 8 * n + high;
        const auto right = load_fragments(
            TransposeB ? address(b.slot, j + line, k + low) : address(b.slot, k + low + line, j),
            !TransposeB);
        warp_multiply(T{}, c.of[n], left, {right[0], right[1]});
        warp_multiply(T{}, c.of[n + 1], left, {right[2], right[3]});
      }
    }
  }

 private:
  /// The packs of a row are swizzled, so that eight rows of one pack lie in different banks.
  __device__ T* address(int slot, int i, int j) const {
    return tiles<T>() + (slot * tile_elements + i * tile_size + (j ^ ((i & 7) * 8)));
  }
};

/// One block per task. `T` is the type that the tensor cores multiply, or void for none.
template <class Kernel, class T>
__global__ void __launch_bounds__(cuda_tile_team::threads, 1)
    run_tiles(const __grid_constant__ Kernel kernel) {
  if constexpr (std::is_void_v<T>)
    kernel(float_tile_team{}, blockIdx.x);
  else
    typed_team<T>::specialized(kernel)(tensor_tile_team<T>{}, blockIdx.x);
}

template <TileKernel Kernel>
void launch_tiles(cuda_device& target, const Kernel& kernel) {
  const std::optional<dtype> type = uniform_operands::type_in(kernel);
  auto* loop = type == dtype::f16 ? run_tiles<Kernel, f16> : run_tiles<Kernel, void>;
  if (type == dtype::bf16 && compiled_for(target, run_tiles<Kernel, bf16>, 80))
    loop = run_tiles<Kernel, bf16>;
  launch_kernel(target, loop,
                {kernel.extent().rows, cuda_tile_team::threads, cuda_tile_team::shared_bytes},
                kernel);
}

template <TileKernel... Kernels>
void register_tile_kernels() {
  (register_launcher<Kernels, &launch_tiles<Kernels>>(), ...);
}

}  // namespace berth::detail
