// The file of --config: flags by their names, in TOML.
#pragma once

#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <array>
#include <charconv>
#include <iterator>
#include <map>

namespace examples {

/// Gives CLI11 those of a file's settings that the command line leaves open.
class config_file : public CLI::ConfigTOML {
 public:
  explicit config_file(const CLI::App& app) : app_(&app) {}

  /// CLI11 calls it after reading the command line.
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::map<const CLI::Option*, CLI::ConfigItem> settings;
    for (const auto& [key, value] : parse(input)) {
      std::string name(key.str());
      std::ranges::replace(name, '_', '-');
      const CLI::Option* flag = app_->get_option_no_throw("--" + name);
      if (flag == nullptr || !flag->get_configurable())
        refuse(key.source(), "'" + std::string(key.str()) + "' is not a setting; see --help");
      if (!settings.try_emplace(flag, CLI::ConfigItem{{}, name, {text_for(*flag, value)}}).second)
        refuse(key.source(), name + " is given twice");
    }
    std::vector<CLI::ConfigItem> open;
    for (const auto& [flag, item] : settings) {
      // A switch that is off, or an empty list, must not count as given, or it would exclude
      // others.
      const bool off = item.inputs[0] == (is_switch(*flag) ? "false" : "");
      if (!off && flag->count() == 0 && !overruled(flag)) open.push_back(item);
    }
    return open;
  }

 private:
  [[noreturn]] static void refuse(const toml::source_region& place, const std::string& reason) {
    throw CLI::ConfigError("--config, line " + std::to_string(place.begin.line) + ": " + reason);
  }

  static toml::table parse(std::istream& input) {
    const std::string source(std::istreambuf_iterator<char>(input), {});  // a pipe cannot seek
    try {
      return toml::parse(source);
    } catch (const toml::parse_error& error) {
      refuse(error.source(), std::string(error.description()) +
                                 "; the file must be TOML in UTF-8, with text in quotes");
    }
  }

  static bool is_switch(const CLI::Option& flag) { return flag.get_expected_min() == 0; }

  /// Whether the command line excludes `flag`, or a flag that it needs.
  static bool overruled(const CLI::Option* flag) {
    const auto given = [](const CLI::Option* other) {
      return other->count() > 0 && (!is_switch(*other) || other->as<bool>());
    };
    return std::ranges::any_of(flag->get_excludes(), given) ||
           std::ranges::any_of(flag->get_needs(), overruled);
  }

  /// The value as the command line would have it.
  static std::string text_for(const CLI::Option& flag, const toml::node& value) {
    const auto expect = [&](bool fine, const char* what) {
      if (!fine) refuse(value.source(), flag.get_name().substr(2) + " takes " + what);
    };
    if (is_switch(flag)) {
      expect(value.is_boolean(), "true or false, without quotes");
      return value.value_or(false) ? "true" : "false";
    }
    if (const auto* text = value.as_string()) return text->get();
    const std::string kind = flag.get_type_name();
    expect(!kind.starts_with("DIR") && !kind.starts_with("FILE"), "one path, in quotes");
    if (const auto* list = value.as_array()) {
      std::string all;
      for (const toml::node& each : *list) all += (all.empty() ? "" : ",") + text_for(flag, each);
      return all;
    }
    if (const auto* whole = value.as_integer()) return std::to_string(whole->get());
    expect(value.is_floating_point(), "a number, text in quotes, or a list");
    std::array<char, 400> digits{};  // enough for any double without an exponent
    std::to_chars(digits.data(), &digits.back(), value.value_or(0.0), std::chars_format::fixed);
    return digits.data();
  }

  const CLI::App* app_;
};

}  // namespace examples
