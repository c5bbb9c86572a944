// The benchmarks' command lines.
#pragma once

#include <berth/base/detail/text.hpp>

#include <map>
#include <string>
#include <variant>

namespace benchmark {

/// A switch, a text, or a number of at least 0.
using flag = std::variant<bool*, std::string*, int*>;

/// Sets what the command line names. Returns false for anything else.
inline bool read_flags(int argc, char** argv, const std::map<std::string, flag>& flags) {
  for (int i = 1; i < argc; ++i) {
    const auto found = flags.find(argv[i]);
    if (found == flags.end()) return false;
    if (const auto* on = std::get_if<bool*>(&found->second)) {
      **on = true;
    } else if (++i == argc) {
      return false;
    } else if (const auto* words = std::get_if<std::string*>(&found->second)) {
      **words = argv[i];
    } else {
      int& number = *std::get<int*>(found->second);
      number = berth::detail::natural_number(argv[i]);
      if (number < 0) return false;
    }
  }
  return true;
}

}  // namespace benchmark
