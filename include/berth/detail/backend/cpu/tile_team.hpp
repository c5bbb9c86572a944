// One CPU thread as the team of a tile kernel (see detail/backend/tile_kernel.hpp). Its tiles are
// floats, and stay in the thread's cache.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/cpu/tile_gemm.hpp>
#include <berth/detail/backend/tile_kernel.hpp>

#ifndef __CUDA_ARCH__
namespace berth::detail {

class cpu_tile_team {
  using row = pack<float, tile_size>;

 public:
  struct alignas(64) sums {
    row of[tile_size];
    int rows, columns;
  };
  using operand = const sums*;

  void clear(sums& x, int rows, int columns) const {
    x.rows = rows;
    x.columns = columns;
    std::fill_n(x.of, rows, row{});
  }

  [[gnu::noinline]] void load(sums& x, const tile_window& from) const {
    x.rows = from.rows;
    x.columns = from.columns;
    with_host_isa<widest_loops>([&x, from](auto /*isa*/) {
      // The rows are too short, and too far apart, for the hardware to prefetch them.
      for (int i = 0; i < from.rows; ++i) {
        const auto* first = (from.first + i * from.stride).as<char>();
        for (i64 at = 0; at < from.columns * size_of(from.first.type); at += 64)
          __builtin_prefetch(first + at);
      }
      for (int i = 0; i < from.rows; ++i)
        x.of[i] = cpu_team<tile_size>{}.load(from.first + i * from.stride, from.columns);
    });
  }

  [[gnu::noinline]] void store(const tile_window& to, const sums& x) const {
    with_host_isa<widest_loops>([&x, to](auto /*isa*/) {
      for (int i = 0; i < to.rows; ++i)
        cpu_team<tile_size>{}.store(to.first + i * to.stride, to.columns, x.of[i]);
    });
  }

  operand fetch(int slot, const tile_window& from) const {
    load(own_->slots[slot], from);
    return &own_->slots[slot];
  }

  operand stage(int /*slot*/, const sums& x) const { return &x; }

  template <bool TransposeA, bool TransposeB>
  void multiply(sums& c, operand a, operand b) const {
    multiply_tile<float>({.a = a->of,
                          .a_row_stride = TransposeA ? 1 : tile_size,
                          .a_depth_stride = TransposeA ? tile_size : 1,
                          .b = TransposeB ? transposed(*b) : b->of,
                          .b_stride = tile_size,
                          .c = c.of[0].lanes,
                          .c_stride = tile_size,
                          .rows = c.rows,
                          .columns = round_up(c.columns, 16),
                          .depth = TransposeB ? b->columns : b->rows,
                          .accumulate = true});
  }

  template <class F, class... Others>
  BERTH_SIMD void update(sums& x, F f, const Others&... others) const {
    for (int i = 0, rows = x.rows; i < rows; ++i) x.of[i] = row_of(i, f, x, others...);
  }

  template <class F, class... Others>
  BERTH_SIMD void add_row_sums(float* to, F f, const sums& x, const Others&... others) const {
    for (int i = 0; i < x.rows; ++i) to[i] += total(row_of(i, f, x, others...));
  }

  template <class F, class... Others>
  BERTH_SIMD void add_column_sums(float* to, F f, const sums& x, const Others&... others) const {
    row sum{};
    for (int i = 0; i < x.rows; ++i) sum = each(add_values{}, sum, row_of(i, f, x, others...));
    for (int j = 0; j < tile_size; ++j) to[j] += sum[j];
  }

  /// Forward substitution, in blocks of rows. One GEMM takes all earlier rows out of a block.
  [[gnu::noinline]] void invert(sums& x) const {
    constexpr int block = 4;
    sums& negated = own_->slots[0];
    with_host_isa<widest_loops>([&](auto /*isa*/) {
      for (int i = 0; i < x.rows; ++i) {
        negated.of[i] = scaled(x.of[i], -1);
        x.of[i] = generate<tile_size>([i](int j) { return pick(i == j, 1.0F, 0.0F); });
      }
      for (int first = 0; first < x.rows; first += block) {
        const int rows = smaller(block, x.rows - first);
        multiply_tile<float>({&negated.of[first], tile_size, 1, x.of, tile_size, x.of[first].lanes,
                              tile_size, rows, tile_size, first, true});
        for (int i = first + 1; i < first + rows; ++i) {
          for (int k = first; k < i; ++k)
            x.of[i] = each(add_values{}, x.of[i], scaled(x.of[k], negated.of[i][k]));
        }
      }
    });
  }

  float* vector(int index) const { return own_->vectors[index].lanes; }

  template <class F>
  BERTH_SIMD void each_row(F f) const {
    for (int i = 0; i < tile_size; ++i) f(i);
  }

  bool leader() const { return true; }
  void sync() const {}

 private:
  struct scratch {
    sums slots[tile_slots];
    row vectors[tile_vectors];
  };

  /// A local result cannot alias what `f` reads, so the loop vectorizes.
  template <class F, class... Tiles>
  BERTH_SIMD static row row_of(int i, F f, const Tiles&... tiles) {
    row out;
    for (int j = 0; j < tile_size; ++j) out[j] = f(i, j, tiles.of[i][j]...);
    return out;
  }

  /// In the last slot, which no `fetch` uses. The columns are filled up to a multiple of 16.
  [[gnu::noinline]] const row* transposed(const sums& x) const {
    using four = simd<cpu_isa::baseline>::floats;
    row* to = own_->slots[tile_slots - 1].of;
    static constexpr row zeros{};
    const int rows = x.rows, columns = x.columns;
    for (int i = 0; i < round_up(rows, 16); i += 4) {
      const auto from = generate<4>([&](int r) { return i + r < rows ? &x.of[i + r] : &zeros; });
      for (int j = 0; j < columns; j += 4) {
        four in[4];
        BERTH_UNROLL_ALWAYS
        for (int r = 0; r < 4; ++r) load_vector(in[r], from[r]->lanes + j);
        const four low = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5);
        const four next_low = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
        const four high = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7);
        const four next_high = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
        store_vector(&to[j][i], __builtin_shufflevector(low, next_low, 0, 1, 4, 5));
        store_vector(&to[j + 1][i], __builtin_shufflevector(low, next_low, 2, 3, 6, 7));
        store_vector(&to[j + 2][i], __builtin_shufflevector(high, next_high, 0, 1, 4, 5));
        store_vector(&to[j + 3][i], __builtin_shufflevector(high, next_high, 2, 3, 6, 7));
      }
    }
    return to;
  }

  scratch* own_ = reinterpret_cast<scratch*>(thread_scratch<cpu_tile_team>(sizeof(scratch)));
};

/// Takes the place of the skeleton's loop.
template <TileKernel Kernel>
BERTH_SIMD void run_items(const Kernel& kernel, i64 first, i64 last) {
  const cpu_tile_team team;
  for (i64 task = first; task < last; ++task) kernel(team, task);
}

}  // namespace berth::detail
#endif
