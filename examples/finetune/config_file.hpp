// The file of --config: flags by their names, in TOML or INI.
#pragma once

#include <CLI/CLI.hpp>

#include <sstream>

namespace finetune {

/// CLI11's reader, made to give each flag what it would get on the command line.
class config_file : public CLI::ConfigTOML {
 public:
  explicit config_file(const CLI::App& app) : app_(&app) {
    // CLI11 would end a line at a '#' even within quotes, so `without_comment` does that.
    comment('\0');
  }

  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::stringstream lines;
    for (std::string line; std::getline(input, line);) {
      if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);  // the byte-order mark
      lines << without_comment(line) << '\n';
    }
    std::vector<CLI::ConfigItem> settings;
    for (CLI::ConfigItem& item : CLI::ConfigTOML::from_config(lines)) {
      if (item.name == "++" || item.name == "--") continue;  // where a section opens or closes
      std::ranges::replace(item.name, '_', '-');
      const CLI::Option* flag = app_->get_option_no_throw("--" + item.name);
      if (flag == nullptr || !item.parents.empty() || !flag->get_configurable())
        throw CLI::ConfigError("--config: '" + item.fullname() + "' is not a setting; see --help");
      // A list such as cpu:0,cpu:1 is one value, of which CLI11 would keep only the last part.
      item.inputs = {CLI::detail::join(item.inputs)};
      // A flag that is off must not count as given, or it would exclude others.
      if (flag->get_expected_min() == 0 && CLI::detail::to_lower(item.inputs[0]) == "false")
        continue;
      settings.push_back(item);
    }
    return settings;
  }

 private:
  static std::string without_comment(const std::string& line) {
    char quote = 0;
    for (std::size_t at = 0; at < line.size(); ++at) {
      if (quote == 0 && line[at] == '#') return line.substr(0, at);
      if (line[at] == quote)
        quote = 0;
      else if (quote == 0 && (line[at] == '"' || line[at] == '\''))
        quote = line[at];
    }
    return line;
  }

  const CLI::App* app_;
};

}  // namespace finetune
