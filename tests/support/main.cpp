// Runs the suite "gpu" when given --gpu, and all other suites otherwise.
#define DOCTEST_CONFIG_IMPLEMENT
#include <berth/tensor/binding.hpp>

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdio>
#include <string_view>

#include "skip.hpp"

namespace {

int run(doctest::Context& context) {
  const int code = context.run();
  return code == 0 && testing::skipped ? testing::skipped_code : code;
}

}  // namespace

int main(int argc, char** argv) try {
  doctest::Context context(argc, argv);
  if (std::find(argv, argv + argc, std::string_view("--gpu")) == argv + argc) {
    context.addFilter("test-suite-exclude", "gpu");
    return run(context);
  }
  if (berth::gpu_count() == 0) {
    testing::skip("there is no GPU");
    return testing::skipped_code;
  }
  berth::bind_devices(berth::gpu_count() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0");
  context.addFilter("test-suite", "gpu");
  return run(context);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
