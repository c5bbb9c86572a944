// Parsing lists and numbers.
#pragma once

#include <charconv>
#include <string_view>
#include <vector>

namespace berth::detail {

inline std::string_view trimmed(std::string_view value) {
  const auto first = value.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return value.substr(first, value.find_last_not_of(" \t\r\n") - first + 1);
}

/// The trimmed pieces between commas.
inline std::vector<std::string_view> comma_separated(std::string_view list) {
  std::vector<std::string_view> pieces;
  for (std::size_t comma = 0; comma != std::string_view::npos; list.remove_prefix(comma + 1)) {
    comma = list.find(',');
    pieces.push_back(trimmed(list.substr(0, comma)));
  }
  return pieces;
}

/// The value of a string of digits, or -1.
inline int natural_number(std::string_view digits) {
  int value = -1;
  const char* first = digits.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
  const auto [end, problem] = std::from_chars(first, first + digits.size(), value);
  return problem == std::errc{} && end == first + digits.size() && value >= 0 ? value : -1;
}

}  // namespace berth::detail
