// How a test says that it cannot run on this machine.
#pragma once

#include <doctest/doctest.h>

#include <cstdio>
#include <string>

// A test of the suite "gpu" that not every GPU can run. CTest has one verdict for a process, so
// it is left out of the suite's run, and is registered by itself with --no-skip.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a literal
#define CONDITIONAL_GPU_TEST(name) TEST_CASE(name* doctest::test_suite("gpu") * doctest::skip())

namespace testing {

/// The exit code that CTest reports as skipped.
inline constexpr int skipped_code = 77;

inline bool skipped = false;

/// Unless a check fails, the process then exits with `skipped_code`. The caller returns.
inline void skip(const std::string& reason) {
  std::printf("skipped: %s\n", reason.c_str());
  skipped = true;
}

}  // namespace testing
