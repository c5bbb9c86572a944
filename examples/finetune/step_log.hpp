// The file of --log.
#pragma once

#include <nlohmann/json.hpp>

#include <fstream>
#include <iostream>

#include "paths.hpp"

namespace finetune {

class step_log {
 public:
  /// Keeps the lines up to step `done`, so that a resumed run's log reads like an unbroken one's.
  /// With `keep_earlier`, a log that is there gets another name.
  step_log(fs::path path, std::int64_t done, bool keep_earlier) : path_(std::move(path)) {
    // A link may be /dev/stdout.
    if (keep_earlier && is_regular_file(symlink_status(path_)) && file_size(path_) > 0) {
      const fs::path earlier = first_free(path_.native() + ".earlier-");
      fs::rename(path_, earlier);
      std::cout << "the log that was in " << path_.string() << " is now in " << earlier.string()
                << '\n';
    }
    if (done > 0 && is_regular_file(path_)) {
      std::ifstream earlier(path_);
      std::uintmax_t kept = 0;
      for (std::string line; std::getline(earlier, line) && !earlier.eof();
           kept += line.size() + 1) {
        const auto entry = nlohmann::json::parse(line, nullptr, false);
        if (entry.contains("step") && entry["step"] > done) break;
      }
      fs::resize_file(path_, kept);
    }
    file_.open(path_, done > 0 ? std::ios::app : std::ios::trunc);
    check();
  }

  void write(const nlohmann::ordered_json& entry) {
    file_ << entry.dump() + "\n" << std::flush;
    check();
  }

 private:
  void check() const {
    if (!file_)
      throw berth::file_error("--log: cannot write " + path_.string() + ": " +
                              std::generic_category().message(errno));
  }

  fs::path path_;
  std::ofstream file_;
};

}  // namespace finetune
