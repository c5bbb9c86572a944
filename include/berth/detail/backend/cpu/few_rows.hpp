// The CPU's loop of `few_rows_kernel`.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/kernels/few_rows.hpp>
#include <berth/detail/math/octet.hpp>

#include <bit>
#include <vector>

namespace berth::detail {

#ifndef __CUDA_ARCH__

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

    [[gnu::always_inline]] void get(int at, octet& to) const { to.load(first + at); }
  };

  template <int Width>
  [[gnu::always_inline]] void start(run<Width>& to, i64 output, i64 column) const {
    to.first = address(output, column);
  }
  [[gnu::always_inline]] float value(i64 output, i64 column) const {
    return *address(output, column);
  }
  [[gnu::always_inline]] const T* address(i64 output, i64 column) const {
    return values + output * stride + column;
  }
};

struct nibble_reader {
  nibble_codes from;
  i64 inputs;
  int block_shift, outer_shift;  ///< the logarithms of the blocks' sizes

  template <int Width>
  struct run {
    const u8* codes;
    octet low, high;  ///< the block's 16 values

    [[gnu::always_inline]] void get(int at, octet& to) const {
      u32 word = 0;
      std::memcpy(&word, codes + at / 2, sizeof word);
      to.look_up(word, low, high);
    }
  };

  template <int Width>
  [[gnu::always_inline]] void start(run<Width>& to, i64 output, i64 column) const {
    const i64 block = (output * inputs + column) >> block_shift;
    const float scale = from.scale_levels == nullptr
                            ? from.scale_of<false>(block, 0)
                            : from.scale_of<true>(block, block >> outer_shift);
    to.codes = address(output, column);
    to.low.load(from.levels);
    to.high.load(from.levels + 8);
    to.low.scale(scale, from.rounding);
    to.high.scale(scale, from.rounding);
  }

  float value(i64 output, i64 column) const { return value_in(from, inputs, output, column); }
  [[gnu::always_inline]] const u8* address(i64 output, i64 column) const {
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

    [[gnu::always_inline]] void get(int at, octet& to) const { to.assign(values.lanes + at); }
  };

  template <int Width>
  [[gnu::always_inline]] void start(run<Width>& to, i64 output, i64 column) const {
    const float scale = from.scales_of(output)[column >> tile_shift];
    const auto codes = byte_codes::fetch<Width>(address(output, column), Width);
    to.values =
        rounded_to(from.rounding, from.values(codes, generate<Width>([=](int) { return scale; })));
  }
  float value(i64 output, i64 column) const { return value_in(from, inputs, output, column); }
  [[gnu::always_inline]] const u8* address(i64 output, i64 column) const {
    return from.codes + output * inputs + column;
  }
};

/// One weight times rows of floats, in tiles of `Outputs` by `Rows` that fit the 16 vector
/// registers of AVX2. A row's result does not depend on the rows beside it.
template <class Reader, int Outputs, int Rows>
struct few_rows_tiles {
  static constexpr bool by_row = true;
  static constexpr int host_width = longest_run;
  using sums = pack<float, Outputs * Rows>;

  Reader weight;
  const float* x;  ///< dense
  matrix_view y;
  bool accumulate;
  i64 rows, inputs, outputs;
  i64 regular;  ///< the columns that are read in runs: a multiple of `longest_run`

  [[gnu::always_inline]] void operator()(const cpu_team<host_width>& /*team*/, i64 tile) const {
    // A tile that juts out repeats the last row, and stores nothing for it.
    const auto own =
        generate<Outputs>([&](int o) { return smaller(tile * Outputs + o, outputs - 1); });
    for (i64 first = 0; first < rows; first += Rows) {
      const auto from =
          generate<Rows>([&](int r) { return x + smaller(first + r, rows - 1) * inputs; });
      sums found = regular_sums(own, from, first);
      for (i64 at = regular; at < inputs; ++at) {
        for (int o = 0; o < Outputs; ++o) {
          const float value = weight.value(own[o], at);
          for (int r = 0; r < Rows; ++r) found[r * Outputs + o] += value * from[r][at];
        }
      }
      store(found, first, tile * Outputs);
    }
  }

  [[gnu::always_inline]] sums regular_sums(const pack<i64, Outputs>& own,
                                           const pack<const float*, Rows>& from, i64 first) const {
    pack<octet_sum, Outputs * Rows> running;
    for (i64 column = 0; column < regular; column += longest_run) {
      pack<typename Reader::template run<longest_run>, Outputs> runs;
      BERTH_UNROLL_ALWAYS
      for (int o = 0; o < Outputs; ++o) weight.start(runs[o], own[o], column);
      fetch_ahead(own[0], column, first / Rows);
      BERTH_UNROLL_ALWAYS
      for (int at = 0; at < longest_run; at += 8) {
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

  /// Asks for the next tile while it works on this one, a share in each pass over it.
  [[gnu::always_inline]] void fetch_ahead(i64 output, i64 column, i64 pass) const {
    for (i64 o = pass; o < Outputs; o += divide_up(rows, Rows)) {
      const auto* start = weight.address(smaller(output + Outputs + o, outputs - 1), column);
      BERTH_UNROLL_ALWAYS
      for (std::size_t at = 0; at < longest_run; at += 64 / sizeof *start)
        __builtin_prefetch(start + at, 0, 2);
    }
  }

  [[gnu::always_inline]] void store(const sums& found, i64 first_row, i64 first_output) const {
    for (int r = 0; r < Rows; ++r) {
      for (int o = 0; o < Outputs; ++o) {
        if (first_row + r >= rows || first_output + o >= outputs) continue;
        const view to = y.row(first_row + r) + (first_output + o);
        to.set_number(0, found[r * Outputs + o] + (accumulate ? to.number(0) : 0));
      }
    }
  }
};

/// The outputs that a thread takes at a time: whole tiles of either shape.
inline constexpr i64 few_rows_strip = 12;

/// Some strips of one weight, for one group of rows.
struct few_rows_strips {
  const few_rows_kernel& job;
  const few_rows_weight& weight;
  row_group group;
  const float* x;
  matrix_view y;
  i64 first, last;

  void run() const {
    const i64 inputs = job.inputs;
    const auto shift = [](i64 size) { return std::countr_zero(static_cast<u64>(size)); };
    if (job.coding == weight_coding::nibbles) {
      const nibble_codes& codes = weight.nibbles_of(group.expert);
      return run(nibble_reader{codes, inputs, shift(codes.block), shift(codes.outer_block)},
                 inputs % longest_run == 0 && scales_cover(codes, longest_run));
    }
    if (job.coding != weight_coding::plain) {
      const byte_codes& codes = weight.bytes_of(group.expert);
      const int tile_shift = codes.tiles_across == 1 ? 62 : shift(codes.tile_columns);
      return run(byte_reader{codes, inputs, tile_shift}, scales_cover(codes, longest_run));
    }
    const auto as = [&]<class T>(T) {
      run(plain_reader<T>{weight.plain.first.as<T>(), weight.plain.stride}, true);
    };
    if (weight.plain.first.type == dtype::f32) return as(float{});
    return weight.plain.first.type == dtype::bf16 ? as(bf16{}) : as(f16{});
  }

  template <class Reader>
  void run(const Reader& reader, bool in_runs) const {
    const i64 regular = in_runs ? job.inputs - job.inputs % longest_run : 0;
    return group.rows == 1 ? run<4, 1>(reader, regular) : run<3, 4>(reader, regular);
  }

  template <int Outputs, int Rows, class Reader>
  void run(const Reader& reader, i64 regular) const {
    const few_rows_tiles<Reader, Outputs, Rows> tiles{
        reader, x, y, job.accumulate, group.rows, job.inputs, weight.outputs, regular};
    const i64 begin = first * few_rows_strip / Outputs;
    const i64 end = divide_up(smaller(last * few_rows_strip, weight.outputs), Outputs);
    return has_wide_vectors() ? run_items_wide(tiles, begin, end) : run_items(tiles, begin, end);
  }
};

/// Runs the strips from `first` to `last`, which are numbered by group and then by weight.
inline void run_few_rows(const few_rows_kernel& job, i64 first, i64 last) {
  const i64 strips = job.tiles(few_rows_strip);
  std::vector<float> x;
  for (i64 index = first / strips; index * strips < last; ++index) {
    const row_group group = job.group_at(index);
    if (group.rows == 0) continue;
    x.resize(static_cast<std::size_t>(group.rows * job.inputs));
    for (i64 row = 0; row < group.rows; ++row)
      read_elements(x.data() + row * job.inputs, job.x.row(group.first + row), job.inputs, 1);
    matrix_view y{job.y.row(group.first), job.y.stride};
    i64 start = index * strips;
    for (int i = 0; i < job.count; ++i) {
      const few_rows_weight& weight = job.weights[i];
      const i64 own = divide_up(weight.outputs, few_rows_strip);
      const i64 begin = larger<i64>(first - start, 0), end = smaller(last - start, own);
      if (begin < end) few_rows_strips{job, weight, group, x.data(), y, begin, end}.run();
      start += own;
      y.first = y.first + weight.outputs;
    }
  }
}

#endif

template <>
inline void run_on_cpu<few_rows_kernel>(device& target, const void* erased) {
#ifndef __CUDA_ARCH__
  const auto& job = *static_cast<const few_rows_kernel*>(erased);
  static_cast<cpu_device&>(target).enqueue_ranges(
      job.groups() * job.tiles(few_rows_strip), few_rows_strip * job.rows * job.inputs,
      [job](i64 first, i64 last) { run_few_rows(job, first, last); });
#endif
}

}  // namespace berth::detail
