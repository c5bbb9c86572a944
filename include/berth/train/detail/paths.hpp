// The names within a checkpoint folder, and the files that a run writes, checked before it trains.
#pragma once

#include <berth/io/detail/file.hpp>

namespace berth::detail {

/// Gets the steps before one that fails, and a checkpoint from which a step has failed.
inline constexpr const char* failed_folder = "failed";

/// Gets the checkpoint with the lowest evaluation loss.
inline constexpr const char* best_folder = "best";

/// Exists while the checkpoint is unconfirmed, and holds any previous one.
inline constexpr const char* previous_folder = ".previous";

/// Marks the checkpoint as belonging to an earlier run.
inline constexpr const char* superseded_file = ".superseded";

/// The initial values of the trained weights, if the reference policy needs them.
inline constexpr const char* reference_file = "reference.safetensors";

/// Makes the file's folder, and throws now what writing the file would throw later.
inline void require_writable(const std::string& setting, const std::filesystem::path& file) {
  std::error_code problem;
  const auto folder = absolute(file).parent_path();
  if (is_directory(file))
    problem = std::make_error_code(std::errc::is_a_directory);
  else
    create_directories(folder, problem);
  if (!problem && ::access((exists(file) ? file : folder).c_str(), W_OK) != 0)
    problem = {errno, std::generic_category()};
  require<file_error>(!problem, setting, ": cannot write ", file, ": ", problem.message());
}

/// The same for a file that is written under another name, and then takes the place of `file`.
inline void require_replaceable(const std::string& setting, const std::filesystem::path& file) {
  require_writable(setting, file);
  require<file_error>(!exists(file) || is_regular_file(file), setting, ": ", file,
                      " is not a regular file");
}

/// `stem` with the first number after it that is free.
inline std::filesystem::path first_free(const std::filesystem::path& stem) {
  for (int n = 1;; ++n) {
    std::filesystem::path numbered = text(stem, n);
    if (!exists(numbered)) return numbered;
  }
}

}  // namespace berth::detail
