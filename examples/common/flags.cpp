#include "flags.hpp"

#include <berth/base/error.hpp>
#include <berth/parallel/transport.hpp>

#include <pwd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "build_facts.hpp"
#include "config_file.hpp"
#include "version.hpp"

namespace examples {
namespace {

/// Replaces a leading `~` or `~user` by the home folder, as a shell does. A shell leaves it alone
/// in a config file and in `--out=~/x`.
std::string with_home(const std::string& path) {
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

/// A number that is at least `least`. CLI11's own ranges print their upper end in full.
CLI::Validator at_least(int least) {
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

CLI::Option* as_list(CLI::Option* option) {
  return option->delimiter(',')
      ->take_all()
      ->transform([](const std::string& each) { return CLI::detail::trim_copy(each); })
      ->type_name("LIST");
}

}  // namespace

flag flag::required() const { return {option->required()}; }
flag flag::needs(const char* other) const { return {option->needs(other)}; }
flag flag::excludes(const char* other) const { return {option->excludes(other)}; }
flag flag::show_default() const { return {option->capture_default_str()}; }

command_line::command_line(const std::string& program, const std::string& description)
    : app_(std::make_unique<CLI::App>(description, program)) {
  app_->set_version_flag("--version", version_text(build_facts),
                         "Print what was built in, and exit");
  section("");  // hidden: these are for the berth command
  app_->add_flag("--check-flags")->configurable(false);
  app_->add_option("--skip-settings")->delimiter(',')->take_all()->configurable(false);
  section("Options");
}

command_line::~command_line() = default;

void command_line::section(const char* name) { app_->option_defaults()->group(name)->take_last(); }

void command_line::footer(const char* words) { app_->footer(words); }

flag command_line::text(const char* name, std::string& target, const std::string& kind,
                        const std::string& help) {
  CLI::Option* made = app_->add_option(name, target, help)->type_name(kind);
  return {kind == "DIR" || kind == "FILE" ? made->transform(with_home) : made};
}

flag command_line::path(const char* name, std::filesystem::path& target, const char* kind,
                        const std::string& help) {
  const auto set = [&target](const std::string& given) { target = given; };
  return {app_->add_option_function<std::string>(name, set, help)
              ->type_name(kind)
              ->transform(with_home)};
}

template <class Target>
flag command_line::number(const char* name, Target& target, int least, const std::string& help) {
  return {app_->add_option(name, target, help)->check(at_least(least))->type_name("N")};
}

template flag command_line::number(const char*, std::int64_t&, int, const std::string&);
template flag command_line::number(const char*, std::uint64_t&, int, const std::string&);
template flag command_line::number(const char*, float&, int, const std::string&);
template flag command_line::number(const char*, double&, int, const std::string&);
template flag command_line::number(const char*, std::optional<std::int64_t>&, int,
                                   const std::string&);
template flag command_line::number(const char*, std::optional<double>&, int, const std::string&);

flag command_line::toggle(const char* name, bool& target, const std::string& help) {
  return {app_->add_flag(name, target, help)};
}

flag command_line::toggles(const char* name,
                           const std::vector<std::pair<std::string, bool*>>& targets,
                           const std::string& help) {
  const auto set = [targets](const std::vector<std::string>& given) {
    for (const auto& [word, target] : targets) *target = std::ranges::count(given, word) > 0;
  };
  std::vector<std::string> words;
  words.reserve(targets.size());
  for (const auto& each : targets) words.push_back(each.first);
  return {as_list(app_->add_option_function<std::vector<std::string>>(name, set, help))
              ->check(CLI::IsMember(words))};
}

flag command_line::choice(const char* name, std::string& target,
                          const std::vector<std::string>& choices, const std::string& help) {
  return {text(name, target, "", help).option->check(CLI::IsMember(choices))};
}

flag command_line::list(const char* name, std::vector<std::string>& target,
                        const std::string& help) {
  return {as_list(app_->add_option(name, target, help))};
}

flag command_line::list(const char* name, std::vector<std::int32_t>& target,
                        const std::string& help) {
  return {number(name, target, 0, help).option->delimiter(',')->take_all()};
}

void command_line::config(std::string& file) {
  app_->set_config("--config", "", "Flags by name, in TOML; the command line wins")
      ->type_name("FILE")
      ->transform(with_home)
      ->each([&file](const std::string& given) { file = given; });
  app_->config_formatter(std::make_shared<config_file>(*app_));
}

bool command_line::parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
    return !has("--check-flags");
  } catch (const CLI::Success& help) {
    app_->exit(help);
    return false;
  }
}

bool command_line::has(const char* name) const { return app_->count(name) > 0; }

std::string command_line::first_given_in(const char* name) const {
  for (const CLI::Option* each : std::as_const(*app_).get_options()) {
    if (each->count() > 0 && each->get_group() == name) return each->get_name();
  }
  return "";
}

int failed(const std::string& program, const std::exception& error) {
  std::string line = error.what();
  std::replace(line.begin(), line.end(), '\n', ' ');
  std::cout.flush();
  std::cerr << program + ": " + line + "\n";
  berth::abandon_ranks();
  return 1;
}

}  // namespace examples
