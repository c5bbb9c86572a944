// Storing and validating a dataset's sequences.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/io/dataset.hpp>
#include <berth/io/detail/lines.hpp>
#include <berth/io/detail/sequence_images.hpp>
#include <berth/io/detail/sequence_parser.hpp>

#include <numeric>

namespace berth {
namespace detail {

/// The entry of `row` in a list of pairs that is sorted by sequence, or else the last one before
/// it.
template <class T>
const std::pair<std::size_t, T>* entry_up_to(const std::vector<std::pair<std::size_t, T>>& list,
                                             std::size_t row) {
  const auto after = std::partition_point(list.begin(), list.end(),
                                          [&](const auto& entry) { return entry.first <= row; });
  return after == list.begin() ? nullptr : &after[-1];
}

BERTH_LAZY [[noreturn]] inline void refuse_extra(const std::string& where, const std::string& key,
                                                 const nlohmann::json& value,
                                                 const char* expected) {
  require<file_error>(!value.is_null(), where, ": ", key, " is missing");
  fail<file_error>(where, ": ", key, " is ", printable(value.dump()), ", not ", expected);
}

}  // namespace detail

BERTH_OUT_OF_LINE std::int64_t token_row::counted() const {
  return labels.empty()
             ? 0
             : std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), ignored_label);
}

BERTH_OUT_OF_LINE std::int64_t token_row::longest_document() const {
  std::int64_t longest = 0, first = 0;
  for (const std::int64_t start : document_starts)
    longest = std::max(longest, start - std::exchange(first, start));
  return std::max(longest, std::ssize(ids) - first);
}

BERTH_OUT_OF_LINE token_row token_row::cut_to(std::size_t length) const {
  auto kept = static_cast<std::int64_t>(std::min(length, ids.size()));
  const auto lost =
      std::ranges::find_if(images, [&](const row_image& each) { return each.place.end() > kept; });
  if (lost != images.end()) kept = std::min(kept, lost->place.first_token);
  return {{ids.begin(), ids.begin() + kept},
          {labels.begin(), labels.begin() + std::min(kept, std::ssize(labels))},
          {document_starts.begin(), std::ranges::lower_bound(document_starts, kept)},
          {images.begin(), lost}};
}

BERTH_OUT_OF_LINE token_dataset::token_dataset(const std::filesystem::path& path,
                                               dataset_options options)
    : token_dataset(options) {
  using namespace detail;
  path_ = path.native();
  line_reader lines(path);
  std::size_t last_line = 0;
  for (std::string line; lines.next(line);) {
    if (trimmed(line).empty()) continue;
    const std::string where = lines.where();
    parsed_sequence parsed = parse_sequence(line, where, ignored_label, options.images);
    std::vector<row_image> images;
    if (options.images)
      images = image_finder(path, *options.images, options.image_files)
                   .find(parsed.images, parsed.ids, where);
    const token_row row{parsed.ids, parsed.labels, parsed.document_starts, images};
    const std::string problem = problem_with(row);
    require<file_error>(problem.empty(), where, ": ", problem);
    if (lines_.empty() || lines.number() != last_line + 1)
      lines_.emplace_back(size(), lines.number());
    last_line = lines.number();
    if (!parsed.extras.empty()) extras_.emplace_back(size(), std::move(parsed.extras));
    add_checked(row);
  }
  require_of(path, size() > 0, "the file has no sequences");
  rows_from_file_ = size();
}

BERTH_OUT_OF_LINE void token_dataset::require_row(std::size_t row) const {
  detail::require<std::out_of_range>(row < size(), "token_dataset: there is no sequence ", row,
                                     " among ", size());
}

BERTH_OUT_OF_LINE token_row token_dataset::operator[](std::size_t row) const {
  require_row(row);
  const std::size_t first = row == 0 ? 0 : ends_[row - 1];
  token_row out{{ids_.data() + first, ends_[row] - first},
                {labels_.data() + first, ends_[row] - first}};
  const auto* starts = detail::entry_up_to(document_starts_, row);
  if (starts != nullptr && starts->first == row) out.document_starts = starts->second;
  const auto* images = detail::entry_up_to(images_, row);
  if (images != nullptr && images->first == row) out.images = images->second;
  return out;
}

BERTH_OUT_OF_LINE nlohmann::json token_dataset::extras(std::size_t row) const {
  require_row(row);
  const auto* kept = detail::entry_up_to(extras_, row);
  if (kept == nullptr || kept->first != row) return nlohmann::json::object();
  return detail::parse_outlined(kept->second, origin(row));
}

BERTH_OUT_OF_LINE bool token_dataset::has(std::size_t row, const std::string& key) const {
  return !extras(row)[key].is_null();
}

BERTH_OUT_OF_LINE double token_dataset::number(std::size_t row, const std::string& key) const {
  const nlohmann::json value = extras(row)[key];
  if (!value.is_number()) detail::refuse_extra(origin(row), key, value, "a number");
  return value.get<double>();
}

BERTH_OUT_OF_LINE std::string token_dataset::name(std::size_t row, const std::string& key) const {
  const nlohmann::json value = extras(row)[key];
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_number()) detail::refuse_extra(origin(row), key, value, "a string or a number");
  std::string digits = value.dump();
  if (digits.ends_with(".0")) digits.resize(digits.size() - 2);  // as data frames write 7
  return digits;
}

BERTH_OUT_OF_LINE std::string token_dataset::origin(std::size_t row) const {
  require_row(row);
  if (row >= rows_from_file_) return detail::text("row ", row);
  const auto& [known, line] = *detail::entry_up_to(lines_, row);
  return detail::text(path_, ", line ", line + (row - known));
}

BERTH_OUT_OF_LINE void token_dataset::add(token_row row) {
  const std::string problem = problem_with(row);
  detail::require(problem.empty(), "token_dataset: ", problem);
  add_checked(row);
}

BERTH_OUT_OF_LINE void token_dataset::add_checked(token_row row) {
  const token_row kept =
      options_.max_length == 0 ? row : row.cut_to(static_cast<std::size_t>(options_.max_length));
  cut_rows_ += kept.ids.size() < row.ids.size() ? 1 : 0;
  cut_tokens_ += std::ssize(row.ids) - std::ssize(kept.ids);
  if (const auto starts = kept.document_starts; !starts.empty())
    document_starts_.emplace_back(size(), std::vector(starts.begin(), starts.end()));
  if (!kept.images.empty())
    images_.emplace_back(size(), std::vector(kept.images.begin(), kept.images.end()));
  ids_.insert(ids_.end(), kept.ids.begin(), kept.ids.end());
  labels_.insert(labels_.end(), kept.labels.begin(), kept.labels.end());
  ends_.push_back(ids_.size());
}

BERTH_OUT_OF_LINE std::uint64_t token_dataset::fingerprint() const {
  std::uint64_t hash = 0;
  for (const std::size_t end : ends_) hash = detail::scramble(hash + end);
  for (std::size_t i = 0; i < ids_.size(); ++i) {
    const auto label = static_cast<std::uint32_t>(labels_[i]);
    hash = detail::scramble(hash + (static_cast<std::uint64_t>(ids_[i]) << 32 | label));
  }
  for (const auto& [row, starts] : document_starts_) {
    for (const std::int32_t start : starts)
      hash = detail::scramble(hash + (row << 32 | static_cast<std::uint32_t>(start)));
  }
  for (const auto& [row, images] : images_) {
    for (const row_image& each : images) {
      hash = detail::scramble(hash + (row << 32 | static_cast<std::uint32_t>(each.place.rows)));
      for (const char letter : each.name)
        hash = detail::scramble(hash + static_cast<unsigned char>(letter));
    }
  }
  return hash;
}

BERTH_OUT_OF_LINE std::string token_dataset::problem_with(token_row row) const {
  using detail::text;
  if (row.ids.empty()) return "the sequence has no tokens";
  if (row.labels.size() != row.ids.size())
    return text("there are ", row.ids.size(), " input_ids, but ", row.labels.size(), " labels");
  if (std::string problem = detail::problem_with_images(row.ids, row.images, options_.images);
      !problem.empty())
    return problem;
  if (options_.max_length > 0 &&
      row.cut_to(static_cast<std::size_t>(options_.max_length)).ids.empty())
    return text("the sequence starts with an image that is longer than the limit of ",
                options_.max_length, " tokens");
  std::int32_t previous = 0;
  for (const std::int32_t start : row.document_starts) {
    if (start <= std::exchange(previous, start) || start >= std::ssize(row.ids))
      return text("the document start ", start, " is out of order or outside the sequence");
    if (row.cut_to(static_cast<std::size_t>(start)).ids.size() < static_cast<std::size_t>(start))
      return text("a document starts at ", start, ", which is inside an image");
  }
  const auto outside = [&](std::int32_t value) {
    return value < 0 || value >= options_.vocabulary;
  };
  for (std::size_t i = 0; i < row.ids.size(); ++i) {
    const bool bad_label = row.labels[i] != ignored_label && outside(row.labels[i]);
    if (!outside(row.ids[i]) && !bad_label) continue;
    return text(outside(row.ids[i]) ? "token id " : "label ",
                outside(row.ids[i]) ? row.ids[i] : row.labels[i], " at position ", i,
                " is outside the vocabulary of ", options_.vocabulary);
  }
  return {};
}

BERTH_OUT_OF_LINE std::vector<std::size_t> shuffled_order(std::size_t count, std::uint64_t seed) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t i = count; i > 1; --i)
    std::swap(order[i - 1], order[detail::random_bits(seed, i) % i]);
  return order;
}

}  // namespace berth
