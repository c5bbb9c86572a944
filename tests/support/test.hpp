// What every test file uses.
#pragma once

#include <berth/base/device.hpp>

#include <doctest/doctest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "skip.hpp"

// A test whose body runs in the suite "cpu" and again in the suite "gpu". In it, `D` and `Other`
// are two devices of that kind. With a single GPU, both GPU tags are bound to it.
// The two names differ because doctest keeps only one of the cases with the same name and line.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define DEVICE_TEST(name) DEVICE_TEST_AS(name, DOCTEST_ANONYMOUS(device_test_))
#define DEVICE_TEST_AS(name, body)                                                      \
  template <class D, class Other>                                                       \
  static void body();                                                                   \
  TEST_CASE(name* doctest::test_suite("cpu")) { body<berth::cpu<0>, berth::cpu<1>>(); } \
  GPU_TWIN(name, body)                                                                  \
  template <class D, class Other>                                                       \
  static void body()
#ifdef BERTH_TEST_CPU_ONLY
#define GPU_TWIN(name, body)
#else
#define GPU_TWIN(name, body) \
  TEST_CASE(name " (gpu)" * doctest::test_suite("gpu")) { body<berth::gpu<0>, berth::gpu<1>>(); }
#endif
// NOLINTEND(bugprone-macro-parentheses)

namespace testing {

/// The reference data: `$BERTH_FIXTURES` if that is set, otherwise tests/fixtures.
inline std::filesystem::path fixtures() {
  const char* chosen = std::getenv("BERTH_FIXTURES");  // NOLINT(concurrency-mt-unsafe)
  return chosen != nullptr && *chosen != '\0' ? chosen : BERTH_TEST_FIXTURES;
}

/// What the folder `kind` holds, at the top of the fixtures and in `quantized/`.
inline std::vector<std::filesystem::path> fixtures_in(const char* kind) {
  std::vector<std::filesystem::path> all;
  for (const auto& root : {fixtures(), fixtures() / "quantized"}) {
    for (const auto& item : std::filesystem::directory_iterator(root / kind)) all.push_back(item);
  }
  return all;
}

/// The model whose dequantized weights the file `expected` holds.
inline std::filesystem::path model_of(const std::filesystem::path& expected) {
  return expected.parent_path().parent_path() / "models" / expected.stem();
}

/// The message of the `Error` that `work` throws, or "nothing was thrown".
template <class Error = std::exception, class Work>
std::string message_of(Work&& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// Checks that `message` has each of `words` in it.
inline void check_mentions(const std::string& message, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    INFO("'", word, "' in: ", message);
    CHECK(message.find(word) != std::string::npos);
  }
}

template <class T>
std::vector<double> doubles(const std::vector<T>& values) {
  return {values.begin(), values.end()};
}

/// The largest difference. Equal infinities agree; a NaN or another length gives infinity.
inline double largest_error(const std::vector<double>& got, const std::vector<double>& want) {
  if (got.size() != want.size()) return HUGE_VAL;
  double worst = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double error = got[i] == want[i] ? 0 : std::abs(got[i] - want[i]);
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  return worst;
}

/// |got - want| / |want| in the L2 norm. If `want` is all zeros, `got` must be too.
inline double relative_error(const std::vector<double>& got, const std::vector<double>& want) {
  if (got.size() != want.size()) return HUGE_VAL;
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    difference += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  if (std::isnan(difference)) return HUGE_VAL;
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

/// An empty folder that is removed with its contents at the end of the scope.
class scratch_folder {
 public:
  scratch_folder() {
    std::string name = std::filesystem::temp_directory_path() / "berth-test-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

inline std::string contents_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

/// Checks that `work` throws a `usage_error` with each of `words` in its message.
inline void check_usage_error(const std::function<void()>& work,
                              const std::vector<std::string>& words) {
  check_mentions(message_of<berth::usage_error>(work), words);
}

}  // namespace testing
