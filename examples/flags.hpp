// What the examples' command lines have in common.
#pragma once

#include <berth/base/error.hpp>
#include <berth/optim/schedule.hpp>
#include <berth/parallel/transport.hpp>

#include <pwd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <iostream>

namespace examples {

/// Replaces a leading `~` or `~user` by the home folder, as a shell does. A shell leaves it alone
/// in a config file and in `--out=~/x`.
inline std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe): no thread runs yet
  if (user.empty() && home != nullptr && *home != 0) return home + path.substr(end);
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(1 << 16);
  if (user.empty())
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  else
    getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  if (found != nullptr) return found->pw_dir + path.substr(end);
  if (user.empty()) throw berth::usage_error("'" + path + "': HOME is not set");
  return path;
}

/// Adds flags to a program. One that is given twice takes its last value.
class flags {
 public:
  explicit flags(CLI::App& app) : app_(&app) {}

  void section(const char* name) const { app_->option_defaults()->group(name)->take_last(); }

  /// The kinds "DIR" and "FILE" are paths, in which `~` is the home folder.
  template <class Target>
  CLI::Option* text(const char* flag, Target& target, const std::string& kind,
                    const char* help) const {
    CLI::Option* made = app_->add_option(flag, target, help)->type_name(kind);
    return kind == "DIR" || kind == "FILE" ? made->transform(with_home) : made;
  }

  template <class Target>
  CLI::Option* number(const char* flag, Target& target, int least, const char* help) const {
    return app_->add_option(flag, target, help)->check(at_least(least))->type_name("N");
  }

  void compute_type(std::optional<berth::dtype>& target) const {
    using berth::dtype;
    choice<dtype>("--dtype", target,
                  {{"f32", dtype::f32}, {"bf16", dtype::bf16}, {"f16", dtype::f16}},
                  "Compute type (default: f32 on CPUs, f16 before sm_80, else bf16)");
  }

  void schedule(berth::decay& target) const {
    using berth::decay;
    choice<decay>(
        "--schedule", target,
        {{"constant", decay::constant}, {"linear", decay::linear}, {"cosine", decay::cosine}},
        "How the rate falls after the warm-up (default constant)");
  }

  void quantize(std::string& format, const char* help) const {
    text("--quantize", format, "", help)
        ->check(CLI::IsMember({"nf4", "nf4-double", "fp4", "int8", "fp8", "off"}));
  }

  /// When a training run saves.
  void saving(std::int64_t& steps, double& minutes) const {
    number("--save-every", steps, 0, "Save every N steps, besides at the end and on Ctrl-C")
        ->needs("--out");
    number("--save-minutes", minutes, 0, "...and after N minutes without a save (10; 0 for never)");
  }

  /// split_flags.hpp reads the values.
  void split(std::string& how, std::string& limits) const {
    text("--split", how, "HOW",
         "auto (default), balanced, sequential, or the blocks on each device: 14,18");
    text("--max-memory", limits, "SIZES", "A limit for every device, or one for each: 10GiB,14GiB");
  }

 private:
  /// A number that is at least `least`. CLI11's own ranges print their upper end in full.
  static CLI::Validator at_least(int least) {
    return {[least](const std::string& given) {
              char* end = nullptr;
              const double value = std::strtod(given.c_str(), &end);
              const bool fine =
                  !given.empty() && *end == '\0' && std::isfinite(value) && value >= least;
              return fine ? std::string()
                          : "'" + given + "' is not a number of at least " + std::to_string(least);
            },
            ""};
  }

  template <class Value, class Target>
  void choice(const char* flag, Target& target, const std::map<std::string, Value>& choices,
              const char* help) const {
    app_->add_option_function<std::string>(
            flag, [&target, choices](const std::string& name) { target = choices.at(name); }, help)
        ->check(CLI::IsMember(choices))
        ->type_name("");
  }

  CLI::App* app_;
};

/// Reports the error in one line, ends any other ranks, and returns the exit code.
inline int failed(const std::string& program, const std::exception& error) {
  std::string line = error.what();
  std::replace(line.begin(), line.end(), '\n', ' ');
  std::cout.flush();
  std::cerr << program + ": " + line + "\n";
  berth::abandon_ranks();
  return 1;
}

}  // namespace examples
