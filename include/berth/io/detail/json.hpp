// Parsing untrusted JSON, with limits on size and depth.
#pragma once

#include <berth/io/detail/file.hpp>

#include <nlohmann/json.hpp>

namespace berth::detail {

inline constexpr std::size_t max_json_bytes = std::size_t{64} << 20;
inline constexpr int max_json_depth = 64;
inline constexpr i64 max_json_values = 1'000'000;

struct json_outline {
  int depth = 0;
  i64 values = 1;      ///< about as many as there are in all
  i64 top_values = 1;  ///< in the outermost object or array
};

/// Measures JSON text in one pass that allocates nothing.
BERTH_LAZY inline json_outline outline_of(std::string_view source) {
  json_outline outline;
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < source.size(); ++at) {
    const char letter = source[at];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (letter == '\\') ++at;
    } else if (letter == '{' || letter == '[') {
      outline.depth = larger(outline.depth, ++depth);
      ++outline.values;
    } else if (letter == '}' || letter == ']') {
      --depth;
    } else if (letter == ',') {
      ++outline.values;
      if (depth == 1) ++outline.top_values;
    }
  }
  return outline;
}

/// Parses text whose outline the caller has checked. `what` starts the error's message.
BERTH_LAZY inline nlohmann::json parse_outlined(
    std::string_view source, const std::string& what,
    const nlohmann::json::parser_callback_t& filter = nullptr) {
  // The parser would take a zero byte for the end, and ignore the rest.
  require<file_error>(source.find('\0') == std::string_view::npos, what,
                      " is not valid JSON: it has zero bytes");
  try {
    return nlohmann::json::parse(source.begin(), source.end(), filter);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    fail<file_error>(what, " is not valid JSON: ", printable(reason.substr(reason.find(' ') + 1)));
  }
}

BERTH_LAZY inline nlohmann::json parse_json(std::string_view source, const std::string& what,
                                            i64 max_values = max_json_values) {
  const json_outline outline = outline_of(source);
  require<file_error>(outline.depth <= max_json_depth, what, " has JSON nested ", outline.depth,
                      " deep; the limit is ", max_json_depth);
  require<file_error>(outline.values <= max_values, what, " has more than ", max_values,
                      " JSON values, which is the limit");
  return parse_outlined(source, what);
}

/// Throws if `start` begins the small text file that Git leaves in place of a large one.
BERTH_LAZY inline void refuse_lfs_pointer(const std::filesystem::path& path,
                                          std::string_view start) {
  require_of(path, !start.starts_with("version https://git-lfs"),
             "this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
}

BERTH_LAZY inline void refuse_utf16(const std::filesystem::path& path, std::string_view start) {
  require_of(path, !start.starts_with("\xFF\xFE") && !start.starts_with("\xFE\xFF"),
             "the file is in UTF-16; save it as UTF-8");
}

/// Takes UTF-8 with or without a byte-order mark. Throws a `file_error` that names the file.
BERTH_LAZY inline nlohmann::json read_json_file(const std::filesystem::path& path,
                                                i64 max_values = max_json_values) {
  const input_file file(path);
  require_of(path, file.size() <= max_json_bytes, "the file has ", format_bytes(file.size()),
             "; the limit for JSON is ", format_bytes(max_json_bytes));
  const std::string source = file.read(0, file.size());
  refuse_lfs_pointer(path, source);
  refuse_utf16(path, source);
  return parse_json(source, path.native(), max_values);
}

/// The value under `key`, or null if there is none or `object` is no object.
BERTH_LAZY inline const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

/// The text of a string; empty for any other value.
inline std::string_view string_in(const nlohmann::json& value) {
  const auto* found = value.get_ptr<const std::string*>();
  return found != nullptr ? std::string_view(*found) : std::string_view();
}

/// Whether a setting asks for nothing: absent, null, false, 0 or empty.
BERTH_LAZY inline bool inactive(const nlohmann::json& value) {
  return value.empty() || value == false || value == 0 ||
         (value.is_string() && string_in(value).empty());
}

/// A whole number from 0 to 2^62; -1 for any other value.
BERTH_LAZY inline i64 count_in(const nlohmann::json& value) {
  // A parsed count is unsigned, and one that was set in C++ may be signed. Negative ones wrap.
  const u64 count = value.is_number_integer() ? value.get<u64>() : ~u64{0};
  return count <= u64{1} << 62 ? static_cast<i64>(count) : -1;
}

}  // namespace berth::detail
