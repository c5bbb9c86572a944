// Reads --max-memory and --split.
#pragma once

#include <berth/parallel/plan.hpp>

#include <charconv>
#include <map>
#include <numeric>
#include <sstream>

namespace examples {

/// The pieces between commas, in lower case and without spaces around them.
inline std::vector<std::string> pieces_of(const std::string& list) {
  std::vector<std::string> pieces;
  std::istringstream stream(list + ",");
  for (std::string piece; std::getline(stream >> std::ws, piece, ',');) {
    piece.erase(piece.find_last_not_of(' ') + 1);
    for (char& letter : piece)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    pieces.push_back(piece);
  }
  return pieces;
}

inline std::vector<std::size_t> parse_limits(const std::string& list, std::size_t devices) {
  if (list.empty()) return {};
  const std::map<std::string, double> units{{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                            {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  std::vector<std::size_t> limits;
  for (const std::string& piece : pieces_of(list)) {
    std::istringstream stream(piece);
    double amount = 0;
    std::string unit;
    std::getline(stream >> amount >> std::ws, unit);
    const double bytes = units.contains(unit) ? amount * units.at(unit) : 0;
    if (bytes < 1) {
      throw berth::usage_error(
          "--max-memory: '" + list +
          "' is not a positive size with its unit, such as 10GiB or 500MB, or one "
          "for each device, such as 10GiB,14GiB");
    }
    limits.push_back(static_cast<std::size_t>(std::min(bytes, 0x1p62)));
  }
  if (limits.size() == 1 || limits.size() == devices) return limits;
  throw berth::usage_error("--max-memory: '" + list + "' has " + std::to_string(limits.size()) +
                           " sizes, but --devices has " + std::to_string(devices) +
                           "; give one size, or one for each device");
}

inline berth::split_choice parse_split(const std::string& list, std::size_t devices,
                                       std::int64_t blocks) {
  if (list == "auto") return berth::split_policy::fastest;
  if (list == "balanced") return berth::split_policy::balanced;
  if (list == "sequential") return berth::split_policy::sequential;
  std::vector<std::int64_t> counts;
  for (const std::string& piece : pieces_of(list)) {
    std::uint32_t count = 0;
    const auto [end, problem] = std::from_chars(piece.data(), piece.data() + piece.size(), count);
    if (problem != std::errc{} || *end != '\0') {
      throw berth::usage_error(
          "--split: '" + list +
          "' is not auto, balanced, sequential, or the blocks on each device, such "
          "as 14,18");
    }
    counts.push_back(count);
  }
  if (counts.size() == devices &&
      std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) == blocks)
    return counts;
  throw berth::usage_error("--split: '" + list + "' needs a count for each device (" +
                           std::to_string(devices) + "), adding up to the model's blocks (" +
                           std::to_string(blocks) + ")");
}

}  // namespace examples
