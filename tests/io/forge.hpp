// Writes safetensors files without berth's writer, so that tests can make any file at all.
#pragma once

#include <berth/base/shape.hpp>

#include <fstream>
#include <map>
#include <sstream>

#include "support/test.hpp"

namespace testing {

struct forged {
  std::string dtype;
  berth::shape shape;
  std::string data;
};
using forged_file = std::map<std::string, forged>;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  if (values.empty()) return {};
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string with_length(const std::string& header, const std::string& data = "") {
  return bytes_of<std::uint64_t>({header.size()}) + header + data;
}

inline std::string file_of(const forged_file& tensors) {
  std::string header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header +=
        berth::detail::text(header.empty() ? "\"" : ",\"", name, R"(":{"dtype":")", tensor.dtype,
                            R"(","shape":)", tensor.shape, R"(,"data_offsets":[)", data.size(), ",",
                            data.size() + tensor.data.size(), "]}");
    data += tensor.data;
  }
  return with_length("{" + header + "}", data);
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::vector<std::string> words_of(const std::string& line) {
  std::vector<std::string> words;
  std::istringstream in(line);
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

}  // namespace testing
