// Tokenized training data, from JSON Lines.
#pragma once

#include <berth/base/error.hpp>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <span>
#include <vector>

namespace berth {

/// The label of a token that is not to be predicted.
inline constexpr std::int32_t ignored_label = -100;

/// One sequence. Labels are unshifted: `labels[t]` is predicted from the tokens before t.
struct token_row {
  std::span<const std::int32_t> ids, labels;

  /// The labels that count after the shift.
  std::int64_t counted() const {
    return labels.empty() ? 0
                          : std::count_if(labels.begin() + 1, labels.end(), [](std::int32_t label) {
                              return label != ignored_label;
                            });
  }
};

/// What a `token_dataset` accepts.
struct dataset_options {
  std::int64_t vocabulary =
      std::numeric_limits<std::int32_t>::max();  ///< ids and labels must be below it
  std::int64_t max_length = 0;                   ///< longer rows are cut; 0 for no limit
};

/// Rows of token ids, at 8 bytes a token.
class token_dataset {
 public:
  explicit token_dataset(dataset_options options = {}) : options_(options) {
    detail::require(options.max_length >= 0, "token_dataset: max_length ", options.max_length,
                    " is negative");
  }

  /// Reads a JSON object a line, with `input_ids` and optional `labels` and `attention_mask`.
  /// Masked tokens are dropped, and other keys ignored. Throws a `file_error` that names the first
  /// bad line.
  explicit token_dataset(const std::filesystem::path& path, dataset_options options = {});

  /// Copies a row. Throws if it is empty or has a value outside the vocabulary.
  void add(token_row row);

  std::size_t size() const { return ends_.size(); }
  std::int64_t tokens() const { return std::ssize(ids_); }

  /// Valid until the next `add`.
  token_row operator[](std::size_t row) const {
    detail::require<std::out_of_range>(row < size(), "token_dataset: there is no row ", row,
                                       " among ", size());
    const std::size_t first = row == 0 ? 0 : ends_[row - 1];
    return {{ids_.data() + first, ends_[row] - first},
            {labels_.data() + first, ends_[row] - first}};
  }

  /// What `max_length` has cut off.
  std::int64_t cut_rows() const { return cut_rows_; }
  std::int64_t cut_tokens() const { return cut_tokens_; }

  /// A hash of the rows, which does not depend on how their file was written.
  std::uint64_t fingerprint() const;

 private:
  std::string problem_with(token_row row) const;

  void add_checked(token_row row);

  void add_line(const std::string& line, const std::string& where);

  dataset_options options_;
  std::vector<std::int32_t> ids_, labels_;
  std::vector<std::size_t> ends_;
  std::int64_t cut_rows_ = 0, cut_tokens_ = 0;
};

/// A permutation of 0 to count - 1 that is the same for a seed on every machine.
std::vector<std::size_t> shuffled_order(std::size_t count, std::uint64_t seed);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/impl/dataset.hpp>
#endif
