// Parsing and checking the header of a safetensors file.
#pragma once

#include <berth/base/element.hpp>
#include <berth/base/shape.hpp>
#include <berth/io/detail/json.hpp>

#include <bit>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace berth::detail {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

inline constexpr std::size_t max_header_bytes = 100'000'000;
inline constexpr i64 max_tensors = 500'000;

/// A tensor in a safetensors file.
struct safetensors_entry {
  std::string_view dtype;  ///< as the file spells it: "BF16", "F8_E4M3"
  berth::shape shape;
  std::size_t offset = 0;  ///< from the start of the data
  std::size_t bytes = 0;
};

struct stored_type {
  std::string_view name;
  i64 size;
};

/// The first eight are in the order of `dtype`.
inline constexpr stored_type stored_types[] = {
    {"F32", 4}, {"BF16", 2}, {"F16", 2},     {"I64", 8},     {"I32", 4},    {"I8", 1},
    {"U8", 1},  {"BOOL", 1}, {"F64", 8},     {"I16", 2},     {"U16", 2},    {"U32", 4},
    {"U64", 8}, {"C64", 8},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};

inline std::string_view stored_name(dtype type) {
  return stored_types[static_cast<int>(type)].name;
}

/// The element type that a file's name stands for, if berth has it.
BERTH_LAZY inline std::optional<dtype> dtype_named(std::string_view name) {
  for (int type = 0; type <= static_cast<int>(dtype::boolean); ++type) {
    if (stored_types[type].name == name) return static_cast<dtype>(type);
  }
  return std::nullopt;
}

/// A list of at most six counts whose product is in range; nothing for any other value.
BERTH_LAZY inline std::optional<shape> shape_in(const nlohmann::json& list) {
  if (!list.is_array() || list.size() > shape::max_rank) return std::nullopt;
  shape extents;
  i64 room = max_elements;
  for (const nlohmann::json& item : list) {
    const i64 extent = count_in(item);
    if (extent < 0 || extent > room) return std::nullopt;
    room /= larger<i64>(extent, 1);
    extents.push_back(extent);
  }
  return extents;
}

struct file_header {
  std::map<std::string, safetensors_entry, std::less<>> entries;
  std::map<std::string, std::string> metadata;
};

BERTH_LAZY inline safetensors_entry parse_entry(const nlohmann::json& fields,
                                                const std::string& what) {
  const std::string_view name = string_in(member(fields, "dtype"));
  const auto* type = std::find_if(std::begin(stored_types), std::end(stored_types),
                                  [&](const stored_type& known) { return known.name == name; });
  require<file_error>(type != std::end(stored_types), what, " has the unknown dtype '",
                      printable(name), "'");
  const auto extents = shape_in(member(fields, "shape"));
  require<file_error>(
      extents.has_value(), what,
      " has a bad shape: berth takes up to 6 whole numbers, with a product below 2^59");
  const nlohmann::json& range = member(fields, "data_offsets");
  const bool pair = range.is_array() && range.size() == 2;
  const i64 begin = pair ? count_in(range[0]) : -1;
  const i64 end = pair ? count_in(range[1]) : -1;
  require<file_error>(begin >= 0 && end >= begin, what, " has no valid data_offsets [begin, end]");
  const i64 bytes = extents->elements() * type->size;
  require<file_error>(end - begin == bytes, what, " is ", name, " ", *extents, ", which takes ",
                      bytes, " bytes, but its data_offsets span ", end - begin);
  return {type->name, *extents, static_cast<std::size_t>(begin), static_cast<std::size_t>(bytes)};
}

/// The tensors must cover the data exactly, in some order.
BERTH_LAZY inline void check_tiling(const file_header& header, std::size_t data_bytes,
                                    const std::filesystem::path& path) {
  std::multimap<std::pair<std::size_t, std::size_t>, std::string_view> ranges;
  for (const auto& [name, entry] : header.entries)
    ranges.emplace(std::pair(entry.offset, entry.bytes), name);
  std::size_t end = 0;
  std::string_view previous;
  for (const auto& [range, name] : ranges) {
    if (range.first < end)
      fail<file_error>(path, ": the data of ", printable(name), " overlaps ", printable(previous));
    if (range.first > end)
      fail<file_error>(path, ": no tensor owns the ", range.first - end, " bytes before ",
                       printable(name));
    end += range.second;
    previous = name;
  }
  require_of(path, end <= data_bytes, "the file is truncated: its tensors take ", end,
             " bytes, but only ", data_bytes, " are there; download it again");
  require_of(path, end == data_bytes, data_bytes - end, " bytes follow the last tensor");
}

/// Parses and checks the JSON of a file with `data_bytes` after it, one entry at a time.
BERTH_LAZY inline file_header parse_header(std::string_view source, std::size_t data_bytes,
                                           const std::filesystem::path& path) {
  const json_outline outline = outline_of(source);
  require_of(path, outline.depth <= 3, "the header has JSON nested ", outline.depth,
             " deep; the limit is 3");
  require_of(path, outline.top_values <= max_tensors + 1, "the header has more than ", max_tensors,
             " tensors, which is the limit");
  using step = nlohmann::json::parse_event_t;
  file_header header;
  std::string name;
  std::size_t keys = 0;
  i64 values = 0;
  bool has_metadata = false;
  const auto finish = [&](const nlohmann::json& fields) {
    const std::string what = text(path, ": ", printable(name));
    const bool metadata = name == "__metadata__";
    require<file_error>(fields.is_object() || (metadata && fields.is_null()), what,
                        " is not a JSON object");
    require<file_error>(fields.size() == keys, what, " has a key twice");
    const bool first = metadata ? !std::exchange(has_metadata, true)
                                : header.entries.emplace(name, parse_entry(fields, what)).second;
    require<file_error>(first, what, " is in the header twice (a duplicate name)");
    for (auto item = fields.begin(); metadata && item != fields.end(); ++item) {
      require<file_error>(item->is_string(), what, " has a value that is not a string");
      header.metadata.emplace(item.key(), string_in(*item));
    }
  };
  parse_outlined(
      source, text(path, ": the header"), [&](int depth, step now, nlohmann::json& value) {
        if (depth == 0) {
          require_of(path, now == step::object_start || now == step::object_end,
                     "the header is not a JSON object");
        } else if (depth > 1) {
          if (depth == 2 && now == step::key) ++keys;
          if (++values > (name == "__metadata__" ? 100'000 : 100))
            fail<file_error>(path, ": ", printable(name), " has too many values");
          require_of(path, now != step::object_start, "the header has an object inside an entry");
        } else if (now == step::key) {
          name = string_in(value);
          keys = 0;
          values = 0;
        } else if (now != step::object_start) {
          finish(value);
          return false;  // so that no tree of the whole header is built
        }
        return true;
      });
  check_tiling(header, data_bytes, path);
  return header;
}

/// The header's length, from a file's first bytes. Throws for other formats, and names them.
BERTH_LAZY inline std::size_t header_length(std::string_view start, std::size_t file_bytes,
                                            const std::filesystem::path& path) {
  u64 length = 0;
  start.copy(reinterpret_cast<char*>(&length), sizeof length);
  if (file_bytes >= 8 && length <= smaller(file_bytes - 8, max_header_bytes)) return length;
  refuse_lfs_pointer(path, start);
  require_of(path, !start.starts_with("GGUF"), "this is a GGUF file; berth reads only safetensors");
  const bool has_json = start.size() > 8 && start[8] == '{';
  require_of(path, has_json || !(start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02")),
             "this is a PyTorch pickle; berth reads only safetensors");
  require_of(path, file_bytes >= 8, "the file is truncated: it has only ", file_bytes, " bytes");
  require_of(path, length <= max_header_bytes,
             "this is damaged or no safetensors file: its header ", "claims ", length,
             " bytes, and the limit is ", max_header_bytes);
  fail<file_error>(path, ": the file is truncated: its header claims ", length, " bytes, but only ",
                   file_bytes - 8, " follow; download it again");
}

}  // namespace berth::detail
