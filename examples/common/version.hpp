// What --version prints.
#pragma once

#include <berth/base/version.hpp>

#include <string>
#include <vector>

namespace examples {

/// The optional parts that a wheel's program could not load, each with the cause.
inline std::vector<std::string>& unloaded_parts() {
  static std::vector<std::string> all;
  return all;
}

/// `build` has a line for each fact that CMake knows.
inline std::string version_text(const std::string& build) {
  std::string all = "berth " + std::to_string(BERTH_VERSION_MAJOR) + "." +
                    std::to_string(BERTH_VERSION_MINOR) + "." +
                    std::to_string(BERTH_VERSION_PATCH) + "\n" + build;
  for (const std::string& problem : unloaded_parts()) all += "\n" + problem;
  return all;
}

}  // namespace examples
