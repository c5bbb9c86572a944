// Keeping and checking the rows of a dataset.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/io/dataset.hpp>
#include <berth/io/detail/lines.hpp>
#include <berth/io/detail/row.hpp>

#include <numeric>

namespace berth {
namespace detail {

/// The entry of `row` in a list of pairs that is sorted by row, or else the last one before it.
template <class T>
const std::pair<std::size_t, T>* entry_up_to(const std::vector<std::pair<std::size_t, T>>& list,
                                             std::size_t row) {
  const auto after = std::partition_point(list.begin(), list.end(),
                                          [&](const auto& entry) { return entry.first <= row; });
  return after == list.begin() ? nullptr : &after[-1];
}

[[noreturn]] inline void refuse_extra(const std::string& where, const std::string& key,
                                      const nlohmann::json& value, const char* expected) {
  require<file_error>(!value.is_null(), where, ": ", key, " is missing");
  fail<file_error>(where, ": ", key, " is ", printable(value.dump()), ", not ", expected);
}

}  // namespace detail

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
    parsed_row parsed = parse_row(line, where, ignored_label);
    const token_row row{parsed.ids, parsed.labels, parsed.document_starts};
    const std::string problem = problem_with(row);
    require<file_error>(problem.empty(), where, ": ", problem);
    if (lines_.empty() || lines.number() != last_line + 1)
      lines_.emplace_back(size(), lines.number());
    last_line = lines.number();
    if (!parsed.extras.empty()) extras_.emplace_back(size(), std::move(parsed.extras));
    add_checked(row);
  }
  require_of(path, size() > 0, "the file has no rows");
  rows_from_file_ = size();
}

BERTH_OUT_OF_LINE void token_dataset::require_row(std::size_t row) const {
  detail::require<std::out_of_range>(row < size(), "token_dataset: there is no row ", row,
                                     " among ", size());
}

BERTH_OUT_OF_LINE token_row token_dataset::operator[](std::size_t row) const {
  require_row(row);
  const std::size_t first = row == 0 ? 0 : ends_[row - 1];
  token_row out{{ids_.data() + first, ends_[row] - first},
                {labels_.data() + first, ends_[row] - first}};
  const auto* starts = detail::entry_up_to(document_starts_, row);
  if (starts != nullptr && starts->first == row) out.document_starts = starts->second;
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
  const std::size_t kept =
      options_.max_length == 0
          ? row.ids.size()
          : std::min(row.ids.size(), static_cast<std::size_t>(options_.max_length));
  cut_rows_ += kept < row.ids.size() ? 1 : 0;
  cut_tokens_ += static_cast<std::int64_t>(row.ids.size() - kept);
  const auto cut_off = std::lower_bound(row.document_starts.begin(), row.document_starts.end(),
                                        static_cast<std::int64_t>(kept));
  if (cut_off != row.document_starts.begin())
    document_starts_.emplace_back(size(), std::vector(row.document_starts.begin(), cut_off));
  ids_.insert(ids_.end(), row.ids.data(), row.ids.data() + kept);
  labels_.insert(labels_.end(), row.labels.data(), row.labels.data() + kept);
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
  return hash;
}

BERTH_OUT_OF_LINE std::string token_dataset::problem_with(token_row row) const {
  using detail::text;
  if (row.ids.empty()) return "the row has no tokens";
  if (row.labels.size() != row.ids.size())
    return text("there are ", row.ids.size(), " input_ids, but ", row.labels.size(), " labels");
  std::int32_t previous = 0;
  for (const std::int32_t start : row.document_starts) {
    if (start <= std::exchange(previous, start) || start >= std::ssize(row.ids))
      return text("the document start ", start, " is out of order or outside the row");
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
