// The folder that a run saves into, and its log.
#pragma once

#include <berth/io/json.hpp>

#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>

namespace finetune {

namespace fs = std::filesystem;

inline constexpr const char* state_file = "training_state.safetensors";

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

class save_folder {
 public:
  /// Throws now what a save would throw after hours. A run that has not resumed the folder's save
  /// sets that save aside rather than overwrite it.
  save_folder(fs::path path, bool resumed) : path_(std::move(path)), keep_earlier_(!resumed) {
    std::error_code problem;
    fs::create_directories(path_, problem);
    if (problem)
      throw berth::file_error("--out: cannot make the folder " + path_.string() + ": " +
                              problem.message());
    lock_.reset(std::fopen(path_.c_str(), "re"));
    if (lock_ && flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw berth::file_error("--out: another run is saving into " + path_.string());
    }
    staged([](const fs::path& staging) {
      if (!(std::ofstream(staging / "probe") << "probe" << std::flush))
        throw fs::filesystem_error("", {errno, std::generic_category()});
    });
  }

  /// `write` fills an empty folder. Only when all its files are on disk do they replace the earlier
  /// ones, each in one step. The state holds all that resuming needs, so any moment is safe to die
  /// in.
  void save(const std::function<void(const fs::path&)>& write) {
    staged([&](const fs::path& staging) {
      write(staging);
      const std::vector<fs::path> files(fs::directory_iterator(staging), {});
      if (keep_earlier_) set_aside(files);
      keep_earlier_ = false;
      for (const fs::path& file : files) {
        if (file.filename() != state_file) fs::rename(file, path_ / file.filename());
      }
      fs::rename(staging / state_file, path_ / state_file);
      if (lock_) fsync(fileno(lock_.get()));
    });
  }

 private:
  struct closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void staged(const std::function<void(const fs::path&)>& work) const {
    const fs::path staging = path_ / ".saving";
    std::error_code ignored;
    const auto refuse = [&](const std::string& why) {
      fs::remove_all(staging, ignored);
      return berth::file_error("--out: cannot save into " + path_.string() + ": " + why);
    };
    try {
      fs::remove_all(staging);
      fs::create_directory(staging);
      work(staging);
    } catch (const fs::filesystem_error& error) {
      throw refuse(error.code().message());
    } catch (const berth::file_error& error) {
      throw refuse(error.what());
    }
    fs::remove_all(staging, ignored);
  }

  /// Moves away what `files` would replace, and what would make a loader take the wrong weights.
  void set_aside(std::vector<fs::path> files) const {
    files.insert(files.end(), {"adapter_config.json", "adapter_model.safetensors"});
    // A checkpoint is an earlier save only if a state lies beside it.
    if (exists(path_ / state_file)) files.insert(files.end(), save_files.begin(), save_files.end());
    fs::path earlier;
    for (int n = 1; earlier.empty() || exists(earlier); ++n)
      earlier = path_ / ("earlier-" + std::to_string(n));
    for (const fs::path& file : files) {
      if (!exists(path_ / file.filename())) continue;
      if (fs::create_directory(earlier))
        std::cout << "the save that was in " << path_.string() << " is now in " << earlier.string()
                  << '\n';
      fs::rename(path_ / file.filename(), earlier / file.filename());
    }
  }

  fs::path path_;
  bool keep_earlier_;
  std::unique_ptr<std::FILE, closer> lock_;
};

class step_log {
 public:
  /// Keeps the lines up to step `done`, so that a resumed run's log reads like an unbroken one's.
  step_log(fs::path path, std::int64_t done) : path_(std::move(path)) {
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
