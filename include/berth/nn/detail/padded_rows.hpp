// Rows of similar length, padded to one length, so that a few launches take all of a batch's rows.
//
// Padding needs no mask: no real token sees a later one, and a padded one's gradient is 0.
#pragma once

#include <berth/backend/kernels/attention.hpp>
#include <berth/backend/launch.hpp>
#include <berth/backend/map.hpp>

#include <functional>
#include <vector>

namespace berth::detail {

/// The matrix `x` as [tokens, heads, size], with the same distance between its tokens.
inline array as_heads(array x, i64 size) {
  x.extents = {x.extents[0], x.extents[1] / size, size};
  x.strides = {x.strides[0], size, 1};
  return x;
}

/// How rows are shared out.
struct padding_rule {
  std::function<i64(i64)> padded;     ///< the length that a row would get by itself
  std::function<i64(i64)> most_rows;  ///< of a padded length
  i64 most_waste = 0;                 ///< tokens of further padding that one launch is worth
};

class padded_rows {
 public:
  /// [tokens, heads, d], in which only the first axis may have gaps, and its padded counterpart.
  using pair = std::pair<array, array>;

  /// Each row that is not empty is in one of the results, the longest in the first.
  static std::vector<padded_rows> share_out(device& place, const std::vector<i64>& lengths,
                                            const padding_rule& rule) {
    std::vector<row_span> spans;
    i64 first = 0;
    for (const i64 length : lengths) {
      if (length > 0) spans.push_back({first, length});
      first += length;
    }
    std::ranges::sort(spans, {}, [](row_span row) { return std::pair(-row.length, row.first); });
    const array table = upload(place, dtype::u8, {spans.size() * sizeof(row_span)}, spans.data());
    std::vector<padded_rows> all;
    i64 waste = 0;
    for (std::size_t i = 0; i < spans.size(); ++i) {
      const i64 own = rule.padded(spans[i].length);
      if (!all.empty()) waste += all.back().length_ - own;
      if (all.empty() || waste > rule.most_waste ||
          all.back().rows_ >= rule.most_rows(all.back().length_)) {
        all.push_back(padded_rows(table, i, own));
        waste = 0;
      }
      ++all.back().rows_;
    }
    return all;
  }

  i64 rows() const { return rows_; }
  i64 length() const { return length_; }

  // A padded array is dense, and has the elements of [groups, rows, length, heads / groups, d].
  void pad(const std::vector<pair>& arrays, i64 groups) const { copy(arrays, groups, false); }
  void unpad(const std::vector<pair>& arrays, i64 groups) const { copy(arrays, groups, true); }

 private:
  padded_rows(array table, std::size_t first_row, i64 length)
      : table_(std::move(table)), first_row_(first_row), length_(length) {}

  void copy(const std::vector<pair>& arrays, i64 groups, bool back) const {
    pad_rows_kernel kernel;
    kernel.spans = table_.read().as<row_span>() + first_row_;
    kernel.rows = rows_;
    kernel.length = length_;
    kernel.groups = groups;
    kernel.back = back;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const auto& [packed, padded] = arrays[i];
      const i64 span = packed.extents[1] * packed.extents[2] / groups;
      kernel.operands[i] = {back ? packed.write_rows() : packed.read_rows(),
                            back ? padded.read() : padded.write(), span};
      kernel.widest = larger(kernel.widest, span);
    }
    launch(table_.place(), kernel);
  }

  array table_;  ///< of the spans of all rows
  std::size_t first_row_;
  i64 rows_ = 0, length_;
};

}  // namespace berth::detail
