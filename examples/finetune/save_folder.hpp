// The folder that a run saves into.
#pragma once

#include <berth/models/llama_save.hpp>

#include <sys/file.h>

#include <fstream>
#include <functional>
#include <iostream>

#include "paths.hpp"

namespace finetune {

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

  /// Whether it holds the save of another run.
  bool has_earlier() const {
    return keep_earlier_ &&
           (exists(path_ / state_file) || exists(path_ / rescue_folder / state_file));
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
    // A checkpoint stays only if it is no earlier save, and nothing of it is replaced.
    const bool replaced = std::ranges::count(files, "config.json", &fs::path::filename) > 0;
    if (exists(path_ / "config.json") && (replaced || exists(path_ / state_file))) {
      files.insert(files.end(),
                   {"config.json", "model.safetensors", "model.safetensors.index.json"});
      files.insert(files.end(), berth::companion_files.begin(), berth::companion_files.end());
      for (const fs::path& file : fs::directory_iterator(path_)) {
        if (file.filename().native().starts_with("model-") && file.extension() == ".safetensors")
          files.push_back(file);
      }
    }
    const fs::path earlier = first_free(path_ / "earlier-");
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

}  // namespace finetune
