// The table of the families' fixtures. A new family adds a line to tests/fixtures/families.txt.
#pragma once

#include <fstream>
#include <iterator>

#include "test.hpp"

namespace testing {

/// Each names a model, a training run and a generation. `more` follow them.
inline std::vector<std::string> family_runs(const std::vector<std::string>& more = {}) {
  std::ifstream table(fixtures() / "families.txt");
  std::vector<std::string> names(std::istream_iterator<std::string>(table), {});
  REQUIRE(!names.empty());
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

/// For a test that tries many settings on each family. Sanitizers slow it sevenfold, so there it
/// takes only the families with a recurrent state or with tensors that pass between blocks.
inline std::vector<std::string> families_to_sweep(const std::vector<std::string>& more = {}) {
#ifdef BERTH_TEST_CPU_ONLY
  std::vector<std::string> names{"gemma4-e", "qwen3.5"};
  names.insert(names.end(), more.begin(), more.end());
  return names;
#else
  return family_runs(more);
#endif
}

/// Whether the model's files are quantized, so that it cannot be trained in full.
inline bool is_stored_quantized(const std::string& name) {
  std::ifstream config(fixtures() / "models" / name / "config.json");
  const std::string text(std::istreambuf_iterator<char>(config), {});
  return text.find("quantization_config") != std::string::npos;
}

}  // namespace testing
