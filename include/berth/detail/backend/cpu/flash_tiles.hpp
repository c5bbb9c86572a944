// One thread's tiles of flash attention: a block of queries against a block of keys at a time.
//
// Scores are kept transposed, as [keys, columns], where a column is one query of one of the heads
// that share a KV head. The softmax then runs down the columns, and never across a vector's lanes.
#pragma once

#include <berth/detail/backend/cpu/convert.hpp>
#include <berth/detail/backend/cpu/thread_pool.hpp>
#include <berth/detail/backend/cpu/tile_gemm.hpp>
#include <berth/detail/math/attention.hpp>

#include <utility>

namespace berth::detail {

inline constexpr i64 flash_columns = 64, flash_keys = 128;

/// The head size as the tiles have it, padded with zeros.
BERTH_HOST_DEVICE constexpr i64 flash_depth(i64 head_size) { return round_up(head_size, 16); }

/// What the backward pass needs of a query's softmax: p = exp(score - peak) * share.
struct softmax_statistics {
  float peak, share;
};

#ifndef __CUDA_ARCH__
/// The GEMMs' operands are `T`: bf16 where the processor multiplies that, and otherwise float.
template <class T>
class flash_tiles {
 public:
  /// With `backward`, the tiles serve that pass.
  flash_tiles(i64 head_size, const attention_rule& rule, bool backward)
      : size_(head_size), depth_(flash_depth(head_size)), rule_(rule), backward_(backward) {
    constexpr i64 square = flash_keys * flash_columns;
    const i64 panel = larger(flash_keys, flash_columns) * depth_;
    std::byte* next = thread_scratch<flash_tiles>((9 * panel + 2 * square) * i64{sizeof(T)} +
                                                  (panel + 2 * square) * i64{sizeof(float)});
    const auto take = [&next]<class V>(V*& part, i64 count) {
      part = reinterpret_cast<V*>(std::exchange(next, next + count * i64{sizeof(V)}));
    };
    for (T** part : {&q_.flipped, &q_.pairs, &d_out_.flipped, &d_out_.pairs, &rows_, &k_, &v_,
                     &k_pairs_, &v_pairs_}) {
      take(*part, panel);
    }
    for (T** part : {&rounded_, &key_pairs_}) take(*part, square);
    take(sums_, panel);
    for (float** part : {&scores_, &d_scores_}) take(*part, square);
  }

  /// Starts a block of so many columns, of which `seen(column)` gives the keys and `query(column)`
  /// the row of q. Returns the keys that any of them sees.
  template <class Seen, class Source>
  BERTH_SIMD key_range start(i64 columns, Seen seen, Source query) {
    columns_ = columns;
    width_ = round_up(columns, run);
    key_range any{max_elements, 0};
    seen_by_all_ = {0, max_elements};
    for (i64 c = 0; c < width_; ++c) {
      // Padding sees what the last column does, with a query of zeros.
      const key_range own = seen_[c] = seen(smaller(c, columns - 1));
      if (own.first < own.end) any = {smaller(any.first, own.first), larger(any.end, own.end)};
      seen_by_all_ = {larger(seen_by_all_.first, own.first), smaller(seen_by_all_.end, own.end)};
      peaks_[c] = -0x1.fffffep127F;  // finite, so that a block of hidden keys makes no NaN
      totals_[c] = expected_[c] = 0;
    }
    std::fill_n(sums_, size_ * flash_columns, 0.0F);
    load_columns(q_, query);
    return any;
  }

  /// After `start`, for the backward pass. Each argument is a function of the column.
  template <class Gradient, class Result, class Statistics, class LseGradient>
  BERTH_SIMD void recall(Gradient d_out, Result out, Statistics statistics, LseGradient d_lse) {
    load_columns(d_out_, d_out);
    std::fill(peaks_ + columns_, peaks_ + width_, 0.0F);  // keeps the powers of padding finite
    for (i64 c = 0; c < columns_; ++c) {
      peaks_[c] = statistics(c).peak;
      totals_[c] = statistics(c).share;
      load_row(k_, out(c));
      pack<float, 16> sum{};
      for (i64 i = 0; i < depth_; i += 16) {
        const T *a = rows_ + c * depth_ + i, *b = k_ + i;
        sum = generate<16>([&](int lane) { return sum[lane] + float{a[lane]} * float{b[lane]}; });
      }
      expected_[c] = total(sum) - (totals_[c] == 0 ? 0 : d_lse(c));
    }
  }

  /// Makes so many keys from `first` on the current block. Its rows of k and v start at these.
  BERTH_SIMD void load_keys(i64 first, i64 count, matrix_view k, matrix_view v) {
    first_key_ = first;
    keys_ = count;
    load_rows(k_, count, round_up(count, 2), [&](i64 i) { return k.row(first + i); });
    load_rows(v_, count, round_up(count, 2), [&](i64 i) { return v.row(first + i); });
  }

  /// One step of the online softmax, and of its GEMM with the values.
  BERTH_SIMD void forward() {
    against_columns(scores_, k_, q_);
    for (i64 c = 0; c < width_; c += run) {
      const floats before = at(peaks_ + c);
      floats peak = before;
      for_scores(c, [&](i64 line, const floats& s) __attribute__((always_inline)) {
        put(scores_ + line, s);
        peak = each(larger_value{}, peak, s);
      });
      const floats kept = powers(before, peak);
      floats sum = each(multiply_values{}, at(totals_ + c), kept);
      for (i64 line = c; line < keys_ * flash_columns; line += flash_columns) {
        const floats p = powers(at(scores_ + line), peak);
        sum = each(add_values{}, sum, p);
        put(scores_ + line, p);
      }
      put(peaks_ + c, peak);
      put(totals_ + c, sum);
      for (i64 line = c; line < size_ * flash_columns; line += flash_columns)
        put(sums_ + line, each(multiply_values{}, at(sums_ + line), kept));
    }
    add_over_keys(in_pairs(v_pairs_, v_, keys_), scores_);
  }

  /// Adds this block's terms to dq, and to the rows of `dk` and `dv`, which are `stride` apart.
  BERTH_SIMD void backward(float* dk, float* dv, i64 stride) {
    against_columns(scores_, k_, q_);
    against_columns(d_scores_, v_, d_out_);
    const float scale = rule_.scale, inverse_cap = rule_.softcap == 0 ? 0 : 1 / rule_.softcap;
    for (i64 c = 0; c < width_; c += run) {
      const floats peak = at(peaks_ + c), share = at(totals_ + c), expected = at(expected_ + c);
      for_scores(c, [&](i64 line, const floats& s) __attribute__((always_inline)) {
        const floats p = each(multiply_values{}, powers(s, peak), share);
        floats slope =
            each([scale](float x, float g, float mean) { return x * (g - mean) * scale; }, p,
                 at(d_scores_ + line), expected);
        if (inverse_cap != 0) {
          slope = each(
              [inverse_cap](float g, float x) {
                return pick(x == -infinity, 0.0F, g * (1 - (x * inverse_cap) * (x * inverse_cap)));
              },
              slope, s);
        }
        put(scores_ + line, p);
        put(d_scores_ + line, slope);
      });
    }
    add_over_columns(dv, stride, scores_, d_out_);
    add_over_columns(dk, stride, d_scores_, q_);
    add_over_keys(in_pairs(k_pairs_, k_, keys_), d_scores_);
  }

  /// After the last `forward`.
  BERTH_SIMD softmax_statistics statistics(i64 column) const {
    return {peaks_[column], totals_[column] == 0 ? 0 : 1 / totals_[column]};
  }

  /// Writes a column of the result, or of dq, times `factor`.
  BERTH_SIMD void store(i64 column, view to, float factor) const {
    for (i64 first = 0; first < size_; first += run) {
      const i64 count = smaller<i64>(run, size_ - first);
      floats values;
      for (int i = 0; i < count; ++i)
        values[i] = sums_[(first + i) * flash_columns + column] * factor;
      with_numbers(to + first, [&](auto* typed) { convert_run(typed, values.lanes, count); });
    }
  }

 private:
  static constexpr bool paired = std::is_same_v<T, bf16>;
  /// Columns come in runs of a fixed size, over which loops vectorize.
  static constexpr int run = 32;
  using floats = pack<float, run>;

  /// A row of q or d_out for each column, as the right operand of two GEMMs.
  struct column_operand {
    T* flipped;  ///< [words of the depth, columns]
    T* pairs;    ///< [words of the columns, depth]
  };

  BERTH_SIMD static floats at(const float* from) {
    return generate<run>([from](int lane) { return from[lane]; });
  }
  BERTH_SIMD static void put(float* to, const floats& values) {
    for (int lane = 0; lane < run; ++lane) to[lane] = values[lane];
  }
  BERTH_SIMD static floats powers(const floats& scores, const floats& peak) {
    return each([](float s, float top) { return fast_exponential(s - top); }, scores, peak);
  }

  BERTH_SIMD void load_row(T* to, view from) const {
    // Runs of a fixed size are copied in place, where any other copy would be a call.
    if (from.type != dtype_of<T> || size_ % run != 0) return read_padded(to, depth_, from, size_);
    for (i64 at = 0, end = size_; at < end; at += run)
      std::memcpy(to + at, from.as<T>() + at, run * sizeof(T));
  }

  template <class Source>
  BERTH_SIMD void load_rows(T* to, i64 count, i64 padded, Source source) const {
    for (i64 i = 0; i < count; ++i) load_row(to + i * depth_, source(i));
    std::fill(to + count * depth_, to + padded * depth_, T(0));
  }

  /// Leaves the rows in `rows_` too.
  template <class Source>
  BERTH_SIMD void load_columns(const column_operand& to, Source source) const {
    T* const rows = rows_;
    load_rows(rows, columns_, width_, source);
    const i64 depth = depth_, width = width_;
    T* const flipped = to.flipped;
    for (i64 i = 0; i < depth; i += per_word<T>) {
      for (i64 c = 0; c < width; ++c)
        std::memcpy(flipped + i * flash_columns + c * per_word<T>, rows + c * depth + i, 4);
    }
    if (backward_ && in_pairs(to.pairs, rows, width) == rows)
      std::copy_n(rows, width * depth, to.pairs);
  }

  /// The rows with a word's neighbours from neighbouring rows. Floats are that as they are.
  BERTH_SIMD const T* in_pairs([[maybe_unused]] T* room, const T* rows,
                               [[maybe_unused]] i64 count) const {
    if constexpr (paired) {
      const i64 depth = depth_;
      for (i64 row = 0; row < count; row += 2) {
        for (i64 i = 0; i < depth; i += 16)
          interleave(room + row * depth + 2 * i, rows + row * depth + i, depth);
      }
      return room;
    } else {
      return rows;
    }
  }

  /// Calls `use(offset, scores)` for each key of a run of columns, with -inf for what is hidden.
  template <class Use>
  BERTH_SIMD void for_scores(i64 c, Use use) const {
    const float scale = rule_.scale, cap = rule_.softcap;
    const auto within = [&](i64 key) {
      return static_cast<int>(std::clamp<i64>(key - first_key_, 0, keys_));
    };
    const int keys = static_cast<int>(keys_);
    const int plain_first = within(seen_by_all_.first), plain_end = within(seen_by_all_.end);
    pack<int, run> first{}, end{};
    if (plain_first > 0 || plain_end < keys) {
      first = generate<run>([&](int lane) { return within(seen_[c + lane].first); });
      end = generate<run>([&](int lane) { return within(seen_[c + lane].end); });
    }
    const float* const raw = scores_;
    for (int key = 0; key < keys; ++key) {
      floats s = scaled(at(raw + key * flash_columns + c), scale);
      if (cap != 0) s = each([cap](float x) { return cap * hyperbolic_tangent(x / cap); }, s);
      if (key < plain_first || key >= plain_end) {
        s = each([key](float x, int a,
                       int b) { return pick(key < a, -infinity, pick(key < b, x, -infinity)); },
                 s, first, end);
      }
      use(key * flash_columns + c, s);
    }
  }

  /// to[key, column] = the dot product of their rows.
  BERTH_SIMD void against_columns(float* to, const T* keys, const column_operand& columns) const {
    const i64 words = depth_ / per_word<T>;
    multiply_tile<T>({keys, words, 1, columns.flipped, flash_columns, to, flash_columns, keys_,
                      width_, words, /*accumulate=*/false});
  }

  /// sums_[i, column] += the sum over keys of rows[key, i] * weights[key, column]
  BERTH_SIMD void add_over_keys(const T* rows, float* weights) const {
    const void* right = weights;
    if constexpr (paired) {
      if (keys_ % 2 != 0) std::fill_n(weights + keys_ * flash_columns, width_, 0.0F);
      const i64 lines = keys_ * flash_columns, width = width_;
      T* const to = key_pairs_;
      for (i64 line = 0; line < lines; line += 2 * flash_columns) {
        for (i64 c = 0; c < width; c += 16)
          round_interleaved(to + line + 2 * c, weights + line + c, flash_columns);
      }
      right = to;
    }
    multiply_tile<T>({rows, 1, depth_, right, flash_columns, sums_, flash_columns, size_, width_,
                      divide_up(keys_, per_word<T>), /*accumulate=*/true});
  }

  /// to[key, i] += the sum over columns of weights[key, column] * rows[column, i]
  BERTH_SIMD void add_over_columns(float* to, i64 stride, const float* weights,
                                   const column_operand& rows) const {
    const void* left = weights;
    if constexpr (paired) {
      const i64 lines = keys_ * flash_columns, width = width_;
      T* const rounded = rounded_;
      for (i64 line = 0; line < lines; line += flash_columns) {
        for (i64 c = 0; c < width; c += run) round_run(rounded + line + c, weights + line + c);
      }
      left = rounded;
    }
    multiply_tile<T>({left, flash_columns / per_word<T>, 1, rows.pairs, depth_, to, stride, keys_,
                      depth_, width_ / per_word<T>, /*accumulate=*/true});
  }

  i64 size_, depth_;
  attention_rule rule_;
  bool backward_;

  // The block of columns.
  i64 columns_ = 0, width_ = 0;  ///< without and with padding
  key_range seen_[flash_columns], seen_by_all_;
  alignas(64) float peaks_[flash_columns];
  alignas(64) float totals_[flash_columns];    ///< of the powers; in backward, 1 / that
  alignas(64) float expected_[flash_columns];  ///< d_out . out - d_lse
  column_operand q_{}, d_out_{};
  T* rows_ = nullptr;
  float* sums_ = nullptr;  ///< [head size, columns]: of the result, or of dq

  // The block of keys.
  i64 first_key_ = 0, keys_ = 0;
  T *k_ = nullptr, *v_ = nullptr, *k_pairs_ = nullptr, *v_pairs_ = nullptr;
  float *scores_ = nullptr, *d_scores_ = nullptr;
  T *rounded_ = nullptr, *key_pairs_ = nullptr;
};
#endif

}  // namespace berth::detail
