// The product of a few rows with a weight, which is read once and never written out as values.
#pragma once

#include <berth/detail/backend/kernel.hpp>
#include <berth/detail/math/codes.hpp>
#include <berth/detail/math/octet.hpp>

namespace berth::detail {

// A reader gives the values of a weight, which is [outputs, inputs]:
//
//   run<Width>                     so many adjacent values, of which `get(at, octet&)` gives eight
//   start(run&, output, column)    only for the columns that the kernel is told are `regular`
//   value(output, column)          any single value
//   address(output, column)        of the bytes that hold it

/// The regular columns come in runs of this many.
inline constexpr i64 longest_run = 64;

template <class T>
struct plain_reader {
  const T* values;
  i64 stride;

  template <int Width>
  struct run {
    const T* first;

    BERTH_INLINE void get(int at, octet& to) const { to.load(first + at); }
  };

  template <int Width>
  BERTH_INLINE void start(run<Width>& to, i64 output, i64 column) const {
    to.first = address(output, column);
  }
  BERTH_INLINE float value(i64 output, i64 column) const { return *address(output, column); }
  BERTH_INLINE const T* address(i64 output, i64 column) const {
    return values + output * stride + column;
  }
};

struct nibble_reader {
  nibble_codes from;
  i64 inputs;
  int block_shift, outer_shift;  ///< the logarithms of the blocks' sizes

  template <int Width>
  struct run {
#ifdef __CUDA_ARCH__
    static_assert(Width == 8);
    pack<float, 8> values;

    BERTH_INLINE void get(int /*at*/, octet& to) const { to.lanes = values; }
#else
    const u8* codes;
    octet low, high;  ///< the block's 16 values

    BERTH_INLINE void get(int at, octet& to) const {
      u32 word = 0;
      std::memcpy(&word, codes + at / 2, sizeof word);
      to.look_up(word, low, high);
    }
#endif
  };

  template <int Width>
  BERTH_INLINE void start(run<Width>& to, i64 output, i64 column) const {
    const i64 block = (output * inputs + column) >> block_shift;
    const float scale = from.scale_levels == nullptr
                            ? from.scale_of<false>(block, 0)
                            : from.scale_of<true>(block, block >> outer_shift);
#ifdef __CUDA_ARCH__
    const u32 word = *reinterpret_cast<const u32*>(address(output, column));
    to.values = rounded_to(from.rounding, generate<8>([&](int lane) {
                             return __ldg(from.levels + nibble(word, lane)) * scale;
                           }));
#else
    to.codes = address(output, column);
    to.low.load(from.levels);
    to.high.load(from.levels + 8);
    to.low.scale(scale, from.rounding);
    to.high.scale(scale, from.rounding);
#endif
  }

  BERTH_HOST_DEVICE float value(i64 output, i64 column) const {
    const i64 at = output * inputs + column;
    const float exact = from.levels[nibble(from.codes, at)] * from.scale_of(at / from.block);
    return rounded_to<1>(from.rounding, {exact})[0];
  }
  BERTH_INLINE const u8* address(i64 output, i64 column) const {
    return from.codes + ((output * inputs + column) >> 1);
  }
};

struct byte_reader {
  byte_codes from;
  i64 inputs;
  int tile_shift;  ///< a column is in the tile `column >> tile_shift`

  template <int Width>
  struct run {
    pack<float, Width> values;

    BERTH_INLINE void get(int at, octet& to) const { to.assign(values.lanes + at); }
  };

  template <int Width>
  BERTH_INLINE void start(run<Width>& to, i64 output, i64 column) const {
    to.values = read<Width>(output, column, column >> tile_shift);
  }
  BERTH_HOST_DEVICE float value(i64 output, i64 column) const {
    return read<1>(output, column, column / from.tile_columns)[0];
  }
  BERTH_INLINE const u8* address(i64 output, i64 column) const {
    return from.codes + output * inputs + column;
  }

  template <int Width>
  BERTH_INLINE pack<float, Width> read(i64 output, i64 column, i64 tile) const {
    const auto factors = generate<Width>([f = from.scales_of(output)[tile]](int) { return f; });
    return rounded_to(
        from.rounding,
        from.values(byte_codes::fetch<Width>(address(output, column), Width), factors));
  }
};

/// y = x W', or y += that. A team takes `Outputs` rows of W, and x in pieces of `Rows` rows. A
/// row's result does not depend on the rows beside it.
template <class Reader, int Outputs, int Rows>
struct few_rows_kernel {
  BERTH_SHARED static constexpr const char* name = "few rows";
  static constexpr bool by_row = true;
  static constexpr int host_width = longest_run;
  static constexpr int max_threads = 128;
  using sums = pack<float, Outputs * Rows>;

  Reader weight;
  const float* x;
  i64 x_stride;
  matrix_view y;
  bool accumulate;
  i64 rows, inputs, outputs;
  i64 regular;  ///< the columns that are read in runs: a multiple of `longest_run`

  BERTH_HOST_DEVICE grid extent() const {
    return {divide_up(outputs, Outputs), inputs, Outputs * rows};
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 tile) const {
    // A tile that juts out repeats the last row, and stores nothing for it.
    const auto own =
        generate<Outputs>([&](int o) { return smaller(tile * Outputs + o, outputs - 1); });
    for (i64 first = 0; first < rows; first += Rows) {
      const auto from =
          generate<Rows>([&](int r) { return x + smaller(first + r, rows - 1) * x_stride; });
      sums found = regular_sums(team, own, from, first);
      for (i64 at = regular + team.first() / Team::width; at < inputs;
           at += team.step() / Team::width) {
        for (int o = 0; o < Outputs; ++o) {
          const float value = weight.value(own[o], at);
          for (int r = 0; r < Rows; ++r) found[r * Outputs + o] += value * from[r][at];
        }
      }
      found =
          team.reduce(found, [](const sums& a, const sums& b) { return each(add_values{}, a, b); });
      if (team.leader()) store(found, first, tile * Outputs);
    }
  }

  template <class Team>
  BERTH_INLINE sums regular_sums(const Team& team, const pack<i64, Outputs>& own,
                                 const pack<const float*, Rows>& from, i64 first) const {
    pack<octet_sum, Outputs * Rows> running;
    for (i64 column = team.first(); column < regular; column += team.step()) {
      pack<typename Reader::template run<Team::width>, Outputs> runs;
      BERTH_UNROLL_ALWAYS
      for (int o = 0; o < Outputs; ++o) weight.start(runs[o], own[o], column);
      fetch_ahead(own[0], column, first / Rows);
      BERTH_UNROLL_ALWAYS
      for (int at = 0; at < Team::width; at += 8) {
        pack<octet, Outputs> values;
        BERTH_UNROLL_ALWAYS
        for (int o = 0; o < Outputs; ++o) runs[o].get(at, values[o]);
        BERTH_UNROLL_ALWAYS
        for (int r = 0; r < Rows; ++r) {
          octet factors;
          factors.load(from[r] + column + at);
          BERTH_UNROLL_ALWAYS
          for (int o = 0; o < Outputs; ++o) running[r * Outputs + o].add(values[o], factors);
        }
      }
    }
    sums found;
    BERTH_UNROLL_ALWAYS
    for (int i = 0; i < Outputs * Rows; ++i) found[i] = running[i].total();
    return found;
  }

  /// A CPU asks for the next tile while it works on this one, a share in each pass over it.
  BERTH_INLINE void fetch_ahead([[maybe_unused]] i64 output, [[maybe_unused]] i64 column,
                                [[maybe_unused]] i64 pass) const {
#ifndef __CUDA_ARCH__
    for (i64 o = pass; o < Outputs; o += divide_up(rows, Rows)) {
      const auto* start = weight.address(smaller(output + Outputs + o, outputs - 1), column);
      BERTH_UNROLL_ALWAYS
      for (std::size_t at = 0; at < longest_run; at += 64 / sizeof *start)
        __builtin_prefetch(start + at, 0, 2);
    }
#endif
  }

  BERTH_INLINE void store(const sums& found, i64 first_row, i64 first_output) const {
    BERTH_UNROLL
    for (int r = 0; r < Rows; ++r) {
      BERTH_UNROLL
      for (int o = 0; o < Outputs; ++o) {
        if (first_row + r >= rows || first_output + o >= outputs) continue;
        const view to = y.row(first_row + r) + (first_output + o);
        to.set_number(0, found[r * Outputs + o] + (accumulate ? to.number(0) : 0));
      }
    }
  }
};

/// The tiles fit the 16 vector registers of AVX2.
template <class Reader>
using one_row_kernel = few_rows_kernel<Reader, 4, 1>;
template <class Reader>
using four_rows_kernel = few_rows_kernel<Reader, 3, 4>;

}  // namespace berth::detail
