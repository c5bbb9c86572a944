// Where a run writes, checked before it trains.
#pragma once

#include <berth/models/llama_weights.hpp>

#include <unistd.h>

#include <array>
#include <filesystem>

#include "../same_file.hpp"
#include "settings.hpp"

namespace finetune {

namespace fs = std::filesystem;

inline constexpr const char* state_file = "training_state.safetensors";

/// Within --out, it gets the unsaved steps before one that fails.
inline constexpr const char* rescue_folder = "failed";

/// What decides which weights a loader takes from a folder.
inline constexpr std::array save_files{state_file, "adapter_config.json",
                                       "adapter_model.safetensors", "config.json",
                                       "model.safetensors"};

/// Makes the file's folder, and throws now what writing the file would throw later.
inline void require_writable(const std::string& flag, const fs::path& file) {
  std::error_code problem;
  const fs::path folder = absolute(file).parent_path();
  if (is_directory(file))
    problem = std::make_error_code(std::errc::is_a_directory);
  else
    create_directories(folder, problem);
  if (!problem && access((exists(file) ? file : folder).c_str(), W_OK) != 0)
    problem = {errno, std::generic_category()};
  if (problem)
    throw berth::file_error(flag + ": cannot write " + file.string() + ": " + problem.message());
}

/// The same for a file that is written under another name, and then takes the place of `file`.
inline void require_replaceable(const std::string& flag, const fs::path& file) {
  require_writable(flag, file);
  if (exists(file) && !is_regular_file(file))
    throw berth::file_error(flag + ": " + file.string() + " is not a regular file");
}

/// `stem` with the first number after it that is free.
inline fs::path first_free(const fs::path& stem) {
  for (int n = 1;; ++n) {
    fs::path numbered = stem.native() + std::to_string(n);
    if (!exists(numbered)) return numbered;
  }
}

/// No output may be one of the inputs, or another output.
inline void check_paths(const settings& asked, const berth::llama_weights& weights) {
  std::vector<std::pair<const char*, fs::path>> paths{
      {"--out", asked.out},     {"--log", asked.log},   {"--trace", asked.trace},
      {"--model", asked.model}, {"--data", asked.data}, {"--eval", asked.eval}};
  if (const auto& source = weights.source()) {
    paths.emplace_back("--model", source->folder());
    paths.emplace_back("--model", source->folder() / "config.json");
    for (const fs::path& file : source->files()) paths.emplace_back("--model", file);
  }
  for (const char* file : save_files) {
    if (!asked.adapter.empty()) paths.emplace_back("--adapter", fs::path(asked.adapter) / file);
    if (!asked.out.empty()) paths.emplace_back("--out", fs::path(asked.out) / file);
  }
  for (std::size_t output = 0; output < 3; ++output) {
    for (std::size_t other = output + 1; other < paths.size(); ++other) {
      if (!examples::same_file(paths[output].second, paths[other].second)) continue;
      throw berth::usage_error(std::string(paths[output].first) + " would overwrite " +
                               paths[other].first + ": both are " + paths[other].second.string());
    }
  }
}

}  // namespace finetune
