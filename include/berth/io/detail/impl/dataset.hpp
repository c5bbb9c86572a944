// Reading JSON Lines, and checking rows.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/detail/math/random.hpp>
#include <berth/io/dataset.hpp>
#include <berth/io/detail/json.hpp>

#include <cmath>
#include <cstdio>
#include <numeric>

namespace berth {
namespace detail {

/// Lines end in LF, CR LF or CR.
inline bool next_line(std::FILE* file, std::string& line) {
  line.clear();
  while (true) {
    const int next = getc_unlocked(file);  // NOLINT(concurrency-mt-unsafe): the file is ours
    if (next == EOF) return !line.empty();
    if (next == '\r') {
      if (const int after = std::getc(file); after != '\n') std::ungetc(after, file);
    }
    if (next == '\r' || next == '\n') return true;
    line += static_cast<char>(next);
  }
}

inline std::vector<std::int32_t> integers_in(const nlohmann::json& row, const char* key,
                                             const std::string& where) {
  const nlohmann::json& list = member(row, key);
  require<file_error>(list.is_array(), where, ": ", key,
                      list.is_null() ? " is missing; tokenize the text first" : " is not a list");
  std::vector<std::int32_t> values;
  values.reserve(list.size());
  for (const nlohmann::json& item : list) {
    // Data frames write whole numbers as 7.0, and masks as true and false.
    const bool truth = item.is_boolean() && std::string_view(key) == "attention_mask";
    const double value = item.is_number() ? item.get<double>()
                                          : (truth ? static_cast<double>(item.get<bool>()) : 0.5);
    if (value != std::floor(value) || std::abs(value) > std::numeric_limits<std::int32_t>::max()) {
      fail<file_error>(where, ": ", key, " has ", printable(item.dump()), " at position ",
                       values.size(), ", not a 32-bit integer");
    }
    values.push_back(static_cast<std::int32_t>(value));
  }
  return values;
}

/// The parser's own line number is always 1, which would mislead.
inline nlohmann::json parse_line(const std::string& line, const std::string& where) try {
  return parse_json(line, where);
} catch (const file_error& error) {
  std::string message = error.what();
  constexpr std::string_view own = "line 1, ";
  if (const auto at = message.find(own, where.size()); at != std::string::npos)
    message.erase(at, own.size());
  throw file_error(message);
}

}  // namespace detail

BERTH_OUT_OF_LINE token_dataset::token_dataset(const std::filesystem::path& path,
                                               dataset_options options)
    : token_dataset(options) {
  using namespace detail;
  struct closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  const std::unique_ptr<std::FILE, closer> file(std::fopen(path.c_str(), "rbe"));
  require_call(file != nullptr, "open", path);
  std::string line;
  for (i64 number = 1; next_line(file.get(), line); ++number) {
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);  // also where files were joined
    if (number == 1) {
      refuse_lfs_pointer(path, line);
      refuse_utf16(path, line);
    }
    if (!trimmed(line).empty()) add_line(line, text(path, ", line ", number));
  }
  require_call(std::ferror(file.get()) == 0, "read", path);
  require_of(path, size() > 0, "the file has no rows");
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
  return hash;
}

BERTH_OUT_OF_LINE std::string token_dataset::problem_with(token_row row) const {
  using detail::text;
  if (row.ids.empty()) return "the row has no tokens";
  if (row.labels.size() != row.ids.size())
    return text("there are ", row.ids.size(), " input_ids, but ", row.labels.size(), " labels");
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

BERTH_OUT_OF_LINE void token_dataset::add_line(const std::string& line, const std::string& where) {
  using namespace detail;
  require<file_error>(!trimmed(line).starts_with('['), where,
                      ": this is a JSON list; write one object a line (JSON Lines)");
  const nlohmann::json row = parse_line(line, where);
  std::vector<std::int32_t> ids = integers_in(row, "input_ids", where);
  std::vector<std::int32_t> labels =
      member(row, "labels").is_null() ? ids : integers_in(row, "labels", where);
  if (!member(row, "attention_mask").is_null() && labels.size() == ids.size()) {
    const std::vector<std::int32_t> mask = integers_in(row, "attention_mask", where);
    require<file_error>(mask.size() == ids.size(), where, ": there are ", ids.size(),
                        " input_ids, but attention_mask has ", mask.size());
    std::size_t kept = 0;
    for (std::size_t i = 0; i < mask.size(); ++i) {
      require<file_error>(mask[i] == 0 || mask[i] == 1, where, ": attention_mask has ", mask[i],
                          " at position ", i, ", not 0 or 1");
      ids[kept] = ids[i];
      labels[kept] = labels[i];
      kept += static_cast<std::size_t>(mask[i]);
    }
    ids.resize(kept);
    labels.resize(kept);
  }
  const std::string problem = problem_with({ids, labels});
  require<file_error>(problem.empty(), where, ": ", problem);
  add_checked({ids, labels});
}

BERTH_OUT_OF_LINE std::vector<std::size_t> shuffled_order(std::size_t count, std::uint64_t seed) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t i = count; i > 1; --i)
    std::swap(order[i - 1], order[detail::random_bits(seed, i) % i]);
  return order;
}

}  // namespace berth
