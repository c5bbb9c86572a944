// Skinny GEMM, which reads the weight once in its stored format. Each dot product is summed in a
// fixed order, so a row's result does not depend on the batch.
#pragma once

#include <berth/detail/backend/cpu/simd.hpp>
#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/cpu/thread_pool.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>

#include <utility>

#ifndef __CUDA_ARCH__
namespace berth::detail {

/// A weight of [outputs, inputs], or one expert of a stack.
struct stored_matrix {
  stored_matrix(i64 rows, i64 columns, matrix_view values)
      : outputs(rows),
        inputs(columns),
        plain(values),
        first(values.first.as<u8>()),
        row_bytes(columns * size_of(values.first.type)),
        stride(values.stride * size_of(values.first.type)) {}

  stored_matrix(const few_rows_weight& from, i64 columns, i64 index)
      : stored_matrix(from.outputs, columns, from.plain) {
    if (from.host.decode == nullptr) return;
    weight = &from;
    expert = index;
    const coded_matrix& codes = from.codes;
    first = codes.visit([](const auto& own) { return own.codes; }, expert);
    row_bytes = stride = codes.has_nibbles() || codes.affine.bits == 4 ? inputs / 2 : inputs;
  }

  /// Where to prefetch a row from.
  const u8* address(i64 output) const { return first + output * stride; }

  /// Writes one row, dequantized if necessary.
  template <class T>
  [[gnu::noinline]] void expand(T* to, i64 output) const {
    if (weight == nullptr) return read_elements(to, plain.row(output), inputs, 1);
    weight->host.decode({to, dtype_of<T>}, weight->codes, row(output));
  }

  coded_span row(i64 output) const { return {expert, inputs, output, 0, inputs}; }

  i64 outputs, inputs;
  matrix_view plain;
  const few_rows_weight* weight = nullptr;  ///< if it is quantized
  i64 expert = 0;
  const u8* first;
  i64 row_bytes, stride;
};

/// The outputs of a tile.
inline constexpr int dot_outputs = 4;

/// A tile's rows, stored as `T`, or as bf16 for a `T` of float. A step reads `vectors` vectors of
/// each.
template <cpu_isa Isa, class T, class Stored = T>
struct plain_reader {
  static constexpr int vectors = std::is_same_v<T, Stored> ? 1 : 2;
  pack<const Stored*, dot_outputs> rows;

  BERTH_SIMD void get(simd<Isa>::words& to, int row, i64 column) const {
    if constexpr (std::is_same_v<T, Stored>)
      load_vector(to, rows[row] + column);
    else
      load_widened(to, rows[row] + column);
  }
};

/// Prefetches in step with a loop, so that memory traffic overlaps arithmetic.
struct prefetcher {
  const u8* first;
  i64 per_column;  ///< in 1/256 of a byte
  i64 asked = 0, due = 0;

  BERTH_SIMD void advance(i64 columns) {
    for (due += columns * per_column; asked < due; asked += i64{64} << 8)
      __builtin_prefetch(first + (asked >> 8), 0, 3);
  }
};

/// c = x w', for `count` rows of w from `first` on.
template <class T>
struct dot_gemm {
  /// x has zeros from its last column to a multiple of this.
  static constexpr i64 padding = 32;

  const T* x;
  i64 x_stride, rows;
  const stored_matrix& w;
  i64 first, count;
  float* c;  ///< its rows have scratch for whole tiles
  i64 c_stride;

  /// One copy of the loops for each instruction set, however many callers there are.
  [[gnu::noinline]] void run() const {
    if (rows == 1 && w.weight != nullptr &&
        w.weight->host.multiply(c, {const_cast<T*>(x), dtype_of<T>}, w.weight->codes, w.row(first),
                                count))
      return;
    with_host_isa<cpu_isa::avx512, isa_for<T>>([&](auto isa) { run_tiles<isa()>(); });
  }

 private:
  template <cpu_isa Isa>
  static constexpr int tile_rows = simd<Isa>::registers == 32 ? 4 : 3;
  template <cpu_isa Isa>
  static constexpr i64 per_vector = i64{simd<Isa>::lanes} * per_word<T>;

  i64 depth() const { return round_up(w.inputs, padding); }

  template <cpu_isa Isa>
  BERTH_SIMD void run_tiles() const {
    const i64 passes = divide_up(rows, tile_rows<Isa>), row_bytes = w.row_bytes;
    const i64 ahead = round_up(divide_up(4096, larger<i64>(row_bytes, 1)), dot_outputs);
    const i64 pace = (dot_outputs * row_bytes << 8) / larger<i64>(passes * depth(), 1);
    const bool whole_runs = w.plain && depth() == w.inputs;
    T* const scratch =
        reinterpret_cast<T*>(thread_scratch<dot_gemm>(dot_outputs * depth() * i64{sizeof(T)}));
    const auto expanded =
        generate<dot_outputs>([&](int o) -> const T* { return scratch + o * depth(); });

    for (i64 at = 0; at < count; at += dot_outputs) {
      // A partial tile repeats the last row.
      const auto own =
          generate<dot_outputs>([&](int o) { return first + smaller(at + o, count - 1); });
      const auto stored = [&]<class V>(V /*type*/) {
        return each([&](i64 o) -> const V* { return w.plain.row(o).template as<V>(); }, own);
      };
      const bool more = own[0] + ahead + dot_outputs <= w.outputs;
      prefetcher next{more ? w.address(own[0] + ahead) : nullptr, more ? pace : 0};
      plain_reader<Isa, T> reader{expanded};
      bool ready = whole_runs && w.plain.first.type == dtype_of<T>;
      if (ready) reader.rows = stored(T{});
      if constexpr (std::is_same_v<T, float>) {
        if (whole_runs && w.plain.first.type == dtype::bf16) {
          if (multiply_or_expand<Isa>(plain_reader<Isa, T, bf16>{stored(bf16{})}, at, scratch,
                                      next))
            continue;
          ready = true;
        }
      }
      for (int o = 0; o < dot_outputs && !ready; ++o) {
        w.expand(scratch + o * depth(), own[o]);
        std::fill(scratch + o * depth() + w.inputs, scratch + (o + 1) * depth(), T(0));
      }
      if (rows == 1) multiply<Isa, 1>(reader, 0, at, next);
      for (i64 row = 0; rows > 1 && row < rows; row += tile_rows<Isa>)
        multiply<Isa, tile_rows<Isa>>(reader, row, at, next);
    }
  }

  /// Multiplies a single row straight from registers. With more rows it decodes the weights into
  /// `scratch` instead, and returns false.
  template <cpu_isa Isa, class Reader>
  BERTH_SIMD bool multiply_or_expand(const Reader& given, i64 at, T* scratch,
                                     prefetcher& next) const {
    Reader reader = given;
    if (rows == 1) multiply<Isa, 1>(reader, 0, at, next);
    if (rows == 1) return true;
    const i64 columns = depth();
    for (i64 column = 0; column < columns; column += Reader::vectors * per_vector<Isa>) {
      BERTH_UNROLL_ALWAYS
      for (int o = 0; o < dot_outputs; ++o) {
        BERTH_UNROLL_ALWAYS
        for (int v = 0; v < Reader::vectors; ++v) {
          typename simd<Isa>::words values;
          reader.get(values, o, column + v * per_vector<Isa>);
          store_vector(scratch + o * columns + column + v * per_vector<Isa>, values);
        }
      }
    }
    return false;
  }

  template <cpu_isa Isa, int Rows, class Reader>
  BERTH_SIMD void multiply(Reader& reader, i64 first_row, i64 at, prefetcher& shared) const {
    using words = simd<Isa>::words;
    constexpr i64 run = Reader::vectors * per_vector<Isa>;
    const auto from =
        generate<Rows>([&](int r) { return x + smaller(first_row + r, rows - 1) * x_stride; });
    typename simd<Isa>::floats sums[Rows][dot_outputs] = {};
    prefetcher next = shared;
    for (i64 column = 0, end = depth(); column < end; column += run) {
      next.advance(run);
      words left[Reader::vectors][Rows];
      BERTH_UNROLL_ALWAYS
      for (int i = 0; i < Reader::vectors * Rows; ++i)
        load_vector(left[i / Rows][i % Rows], from[i % Rows] + column + i / Rows * per_vector<Isa>);
      BERTH_UNROLL_ALWAYS
      for (int o = 0; o < dot_outputs; ++o) {
        BERTH_UNROLL_ALWAYS
        for (int v = 0; v < Reader::vectors; ++v) {
          words right;
          reader.get(right, o, column + v * per_vector<Isa>);
          BERTH_UNROLL_ALWAYS
          for (int r = 0; r < Rows; ++r) add_products<T>(sums[r][o], left[v][r], right);
        }
      }
    }
    shared = next;
    BERTH_UNROLL_ALWAYS
    for (int r = 0; r < Rows; ++r) {
      if (first_row + r < rows) store_totals(c + (first_row + r) * c_stride + at, sums[r]);
    }
  }
};

}  // namespace berth::detail
#endif
