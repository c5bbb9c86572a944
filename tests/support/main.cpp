// Runs the suite "gpu" when given --gpu, and all other suites otherwise.
#define DOCTEST_CONFIG_IMPLEMENT
#include <berth/tensor/binding.hpp>

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdio>
#include <string_view>

int main(int argc, char** argv) try {
  doctest::Context context(argc, argv);
  if (std::find(argv, argv + argc, std::string_view("--gpu")) == argv + argc) {
    context.addFilter("test-suite-exclude", "gpu");
    return context.run();
  }
  if (berth::gpu_count() == 0) {
    std::puts("skipped: there is no GPU");
    return 77;  // CTest reports this as skipped
  }
  berth::bind_devices(berth::gpu_count() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0");
  context.addFilter("test-suite", "gpu");
  return context.run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
