// Reading environment variables.
#pragma once

#include <berth/base/detail/text.hpp>
#include <berth/base/error.hpp>

#include <cstdlib>
#include <string_view>

namespace berth::detail {

inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

inline int environment_number(const char* name, int otherwise) {
  const auto value = environment(name);
  if (value.empty()) return otherwise;
  const int number = natural_number(value);
  require(number >= 0, "environment: ", name, " is '", value, "', not a number");
  return number;
}

/// The number of tasks on `node`, from a Slurm list such as "2(x3),1".
inline int slurm_tasks_on(std::string_view list, int node) {
  for (const auto entry : comma_separated(list)) {
    const auto open = entry.find("(x");
    const int tasks = natural_number(entry.substr(0, open));
    const int repeats = open == std::string_view::npos
                            ? 1
                            : natural_number(entry.substr(open + 2, entry.size() - open - 3));
    if (tasks < 0 || repeats < 0) break;
    if (node < repeats) return tasks;
    node -= repeats;
  }
  fail("environment: SLURM_STEP_TASKS_PER_NODE is '", list, "', which has no entry for this node");
}

}  // namespace berth::detail
