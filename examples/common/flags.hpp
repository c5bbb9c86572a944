// The programs' command lines. CLI11 is slow to compile, so only flags.cpp includes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;       // NOLINT(readability-identifier-naming)
class Option;    // NOLINT(readability-identifier-naming)
}  // namespace CLI

namespace examples {

struct flag {
  flag required() const;
  flag needs(const char* other) const;
  flag excludes(const char* other) const;
  flag show_default() const;

  CLI::Option* option;
};

/// A flag that is given twice takes its last value. A name without dashes is positional.
class command_line {
 public:
  command_line(const std::string& program, const std::string& description);
  ~command_line();

  /// The heading in --help of the flags that follow.
  void section(const char* name);
  void footer(const char* words);

  /// The kinds "DIR" and "FILE" are paths, in which `~` is the home folder.
  flag text(const char* name, std::string& target, const std::string& kind,
            const std::string& help);
  flag path(const char* name, std::filesystem::path& target, const char* kind,
            const std::string& help);
  /// flags.cpp lists the types of `Target`.
  template <class Target>
  flag number(const char* name, Target& target, int least, const std::string& help);
  flag toggle(const char* name, bool& target, const std::string& help);
  /// A list of names, each of which sets its target.
  flag toggles(const char* name, const std::vector<std::pair<std::string, bool*>>& targets,
               const std::string& help);
  flag choice(const char* name, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);
  flag list(const char* name, std::vector<std::string>& target, const std::string& help);
  flag list(const char* name, std::vector<std::int32_t>& target, const std::string& help);
  /// Adds --config. `file` gets its value.
  void config(std::string& file);

  /// Throws for a bad command line. Returns false if there is nothing more to do, as after --help.
  bool parse(int argc, char** argv);

  bool has(const char* name) const;
  /// The name of a flag of that section that was given, or else an empty string.
  std::string first_given_in(const char* name) const;

 private:
  std::unique_ptr<CLI::App> app_;
};

/// The values of --quantize.
inline const std::vector<std::string> quant_formats{"nf4",  "nf4-double", "fp4",
                                                    "int8", "fp8",        "off"};

/// Reports the error in one line, ends any other ranks, and returns the exit code.
int failed(const std::string& program, const std::exception& error);

}  // namespace examples
