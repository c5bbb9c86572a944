// A task that a tiny random model can learn by GRPO: to say only tokens from 100 to 139.
#pragma once

#include <nlohmann/json.hpp>

#include <numeric>

#include "test.hpp"

namespace testing {

/// Different values of `first` give different prompts.
inline void write_prompts(const std::filesystem::path& path, int first, int count) {
  std::vector<int> answer(40);
  std::iota(answer.begin(), answer.end(), 100);
  std::ofstream file(path);
  for (int i = first; i < first + count; ++i) {
    std::vector<int> ids(static_cast<std::size_t>(2 + i % 5), 3 * i % 90);
    ids[0] = i;
    file << nlohmann::json{{"input_ids", ids}, {"answer_ids", answer}} << '\n';
  }
}

inline std::vector<nlohmann::json> json_lines(const std::filesystem::path& path) {
  std::vector<nlohmann::json> lines;
  std::ifstream in(path);
  for (std::string line; std::getline(in, line);) lines.push_back(nlohmann::json::parse(line));
  return lines;
}

/// The values of a key in the lines that have it.
inline std::vector<double> column_of(const std::vector<nlohmann::json>& lines, const char* key) {
  std::vector<double> values;
  for (const nlohmann::json& line : lines) {
    if (line.contains(key)) values.push_back(line[key]);
  }
  return values;
}

}  // namespace testing
