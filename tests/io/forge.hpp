// Writes safetensors files without berth's writer, so that tests can make any file at all.
#pragma once

#include <berth/io/safetensors.hpp>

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

inline forged_file tensors_of(const std::filesystem::path& path) {
  const berth::safetensors_file file(path);
  forged_file out;
  for (const auto& name : file.names())
    out[name] = {std::string(file.dtype_of(name)), file.shape_of(name), bytes_of(file.raw(name))};
  return out;
}

inline void write_model(const std::filesystem::path& folder, const std::string& config,
                        const forged_file& tensors) {
  write_file(folder / "config.json", config);
  write_file(folder / "model.safetensors", file_of(tensors));
}

inline std::vector<std::string> words_of(const std::string& line) {
  std::vector<std::string> found;
  std::istringstream in(line);
  for (std::string word; in >> word;) found.push_back(word);
  return found;
}

}  // namespace testing
