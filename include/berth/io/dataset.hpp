// Tokenized training data, from JSON Lines.
#pragma once

#include <berth/base/error.hpp>
#include <berth/io/detail/json_fwd.hpp>
#include <berth/io/image.hpp>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <span>
#include <vector>

namespace berth {

/// The label of a token that is not to be predicted.
inline constexpr std::int32_t ignored_label = -100;

/// One training sequence. Labels are unshifted: `labels[t]` is predicted from the tokens before t.
struct token_row {
  std::span<const std::int32_t> ids, labels;
  /// For a packed sequence: the ascending start of each document after the first. No token attends
  /// across documents.
  std::span<const std::int32_t> document_starts{};
  std::span<const row_image> images{};  ///< in the order of their tokens

  /// The labels that count after the shift.
  BERTH_LAZY std::int64_t counted() const;

  std::int64_t image_tokens() const {
    std::int64_t sum = 0;
    for (const row_image& each : images) sum += each.place.tokens();
    return sum;
  }

  /// The tokens of the longest document, each of which has its own positions.
  BERTH_LAZY std::int64_t longest_document() const;

  /// The first `length` tokens, or fewer if that would cut through an image.
  BERTH_LAZY token_row cut_to(std::size_t length) const;
};

/// What a `token_dataset` accepts.
struct dataset_options {
  std::int64_t vocabulary =
      std::numeric_limits<std::int32_t>::max();  ///< ids and labels must be below it
  std::int64_t max_length = 0;                   ///< longer sequences are cut; 0 for no limit
  /// The model's `config().images`. With them, a sequence's `images` are files relative to the data
  /// file, which `image_files` reads. Without them, that key is one of the extras.
  std::optional<image_settings> images{};
  const image_reader* image_files = nullptr;
};

/// Tokenized sequences, at 8 bytes per token. It reads only the headers of images.
class token_dataset {
 public:
  explicit token_dataset(dataset_options options = {}) : options_(options) {
    detail::require(options.max_length >= 0, "token_dataset: max_length ", options.max_length,
                    " is negative");
  }

  /// Reads a JSON object per line, with `input_ids` and optional `labels`, `attention_mask`,
  /// `completion_mask`, `assistant_masks`, `position_ids` and `seq_lengths`. Any other keys are the
  /// sequence's `extras`. Throws a `file_error` that names the first bad line, or one past 64 MiB.
  BERTH_LAZY explicit token_dataset(const std::filesystem::path& path,
                                    dataset_options options = {});

  /// Copies a sequence. Throws if it is empty, has a value outside the vocabulary, or if its images
  /// do not fit its tokens.
  BERTH_LAZY void add(token_row row);

  std::size_t size() const { return ends_.size(); }
  std::int64_t tokens() const { return std::ssize(ids_); }

  /// Valid until the next `add`.
  BERTH_LAZY token_row operator[](std::size_t row) const;

  /// The sequence's other keys, such as `group` or `reward`, as a JSON object, which may be empty.
  /// They are kept as text and parsed by each call. Include <nlohmann/json.hpp> to look into it.
  BERTH_LAZY nlohmann::json extras(std::size_t row) const;

  /// Whether the sequence has that extra key, with a value other than null.
  BERTH_LAZY bool has(std::size_t row, const std::string& key) const;

  /// The value of an extra key. Throws a `file_error` that names the line and the key if it is
  /// missing or no number.
  BERTH_LAZY double number(std::size_t row, const std::string& key) const;

  /// The same for a name such as a group's: a string as it is, or a number's digits.
  BERTH_LAZY std::string name(std::size_t row, const std::string& key) const;

  /// For your own messages: "FILE, line N", or "row N" for a sequence from `add`.
  BERTH_LAZY std::string origin(std::size_t row) const;

  /// FILE.tokenizer, where prepare.py leaves the tokenizer that made a file's sequences. It need
  /// not exist, and is empty for sequences that come from no file.
  BERTH_LAZY static std::filesystem::path tokenizer_folder_of(const std::string& file) {
    return file.empty() ? "" : file + ".tokenizer";
  }
  std::filesystem::path tokenizer_folder() const { return tokenizer_folder_of(path_); }

  /// What `max_length` has cut off.
  std::int64_t cut_rows() const { return cut_rows_; }
  std::int64_t cut_tokens() const { return cut_tokens_; }

  /// A hash of the sequences without their extras, which does not depend on how their file was
  /// written.
  BERTH_LAZY std::uint64_t fingerprint() const;

 private:
  /// A value that only some sequences have. Lists of these are in the order of the sequences.
  template <class T>
  using sparse_column = std::vector<std::pair<std::size_t, T>>;

  BERTH_LAZY void require_row(std::size_t row) const;

  BERTH_LAZY std::string problem_with(token_row row) const;

  BERTH_LAZY void add_checked(token_row row);

  dataset_options options_;
  std::vector<std::int32_t> ids_, labels_;
  std::vector<std::size_t> ends_;
  sparse_column<std::vector<std::int32_t>> document_starts_;
  sparse_column<std::vector<row_image>> images_;
  sparse_column<std::string> extras_;
  sparse_column<std::size_t> lines_;  ///< where counting resumes: first line, after blank lines
  std::string path_;
  std::size_t rows_from_file_ = 0;
  std::int64_t cut_rows_ = 0, cut_tokens_ = 0;
};

/// A permutation of 0 to count - 1 that is the same for a seed on every machine.
BERTH_LAZY std::vector<std::size_t> shuffled_order(std::size_t count, std::uint64_t seed);

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/dataset.inl>
#endif
