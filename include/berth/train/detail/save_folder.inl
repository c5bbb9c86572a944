// Staging a checkpoint, keeping the one before it, and moving another run's out of the way.
#pragma once

#include <berth/models/save.hpp>
#include <berth/train/detail/paths.hpp>
#include <berth/train/save_folder.hpp>

#include <sys/file.h>

#include <fstream>

namespace berth {
namespace detail {

/// Within `previous_folder`, it names the files of the unconfirmed checkpoint, one a line.
inline constexpr const char* unconfirmed_list = ".files";

/// A checkpoint's files are replaced, never changed, so a second name is as good as a copy.
inline void link_or_copy(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (!exists(from)) return;
  std::error_code no_links;
  create_hard_link(from, to, no_links);
  if (!no_links) return;
  copy_file(from, to);
  const descriptor copy(::open(to.c_str(), O_RDONLY | O_CLOEXEC));
  require_call(copy.get() >= 0 && ::fsync(copy.get()) == 0, "write", to);
}

}  // namespace detail

BERTH_OUT_OF_LINE save_folder::save_folder(std::filesystem::path path, save_folder_options options)
    : path_(std::move(path)), options_(std::move(options)) {
  open();
  staged([](const auto& staging) { detail::write_text(staging / "probe", "probe"); });
}

BERTH_OUT_OF_LINE std::optional<std::filesystem::path> save_folder::state_in(
    const std::filesystem::path& folder) {
  if (!exists(folder / training_state_file) || exists(folder / detail::superseded_file)) return {};
  return folder / training_state_file;
}

BERTH_OUT_OF_LINE void save_folder::save(const writer& write) {
  replace(write, false);
  confirm();
}

BERTH_OUT_OF_LINE void save_folder::save_on_trial(const writer& write) { replace(write, true); }

BERTH_OUT_OF_LINE void save_folder::confirm() {
  if (!options_.continues || !exists(path_ / detail::previous_folder)) return;
  // It vanishes in one step, so that no part of it is ever taken for a checkpoint.
  staged([&](const auto& staging) {
    std::filesystem::rename(path_ / detail::previous_folder, staging / detail::previous_folder);
  });
}

BERTH_OUT_OF_LINE bool save_folder::fall_back() {
  using namespace detail;
  namespace fs = std::filesystem;
  const fs::path previous = path_ / previous_folder;
  if (!options_.continues || !exists(previous)) return false;
  std::vector<std::string> names;
  std::ifstream list(previous / unconfirmed_list);
  for (std::string name; std::getline(list, name);) names.push_back(name);
  save_folder(path_ / failed_folder, {.name = options_.name}).save([&](const fs::path& staging) {
    for (const std::string& name : names) link_or_copy(path_ / name, staging / name);
  });
  // `previous` stays whole until the end, so a run that is killed here can fall back again.
  staged([&](const fs::path& staging) {
    for (const std::string& name : names) {
      link_or_copy(previous / name, staging / name);
      if (exists(staging / name))
        fs::rename(staging / name, path_ / name);
      else
        fs::remove(path_ / name);
    }
  });
  confirm();
  return true;
}

BERTH_OUT_OF_LINE void save_folder::supersede() {
  if (options_.continues || !state_in(path_)) return;
  detail::write_text(
      path_ / detail::superseded_file,
      "A new run was started in this folder. To resume the run that made the checkpoint "
      "beside this file instead, delete this file.\n");
  superseding_ = true;
}

BERTH_OUT_OF_LINE void save_folder::reinstate() noexcept {
  if (std::exchange(superseding_, false)) ::unlinkat(lock_.get(), detail::superseded_file, 0);
}

BERTH_OUT_OF_LINE void save_folder::open() {
  using namespace detail;
  struct stat held{};
  struct stat named{};
  if (::fstat(lock_.get(), &held) == 0 && ::stat(path_.c_str(), &named) == 0 &&
      held.st_dev == named.st_dev && held.st_ino == named.st_ino)
    return;
  std::error_code problem;
  create_directories(path_, problem);
  require<file_error>(!problem, options_.name, ": cannot make the folder ", path_, ": ",
                      problem.message());
  // A folder that has taken the place of this run's own may hold another run's checkpoint.
  if (lock_.get() >= 0) options_.continues = false;
  descriptor folder(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems have no locks; only a lock that is taken stops the run.
  require<file_error>(::flock(folder.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
                      options_.name, ": another run is saving into ", path_);
  lock_ = std::move(folder);
}

BERTH_OUT_OF_LINE void save_folder::replace(const writer& write, bool unconfirmed) {
  namespace fs = std::filesystem;
  open();
  staged([&](const fs::path& staging) {
    write(staging);
    std::vector<fs::path> names;
    for (const fs::path& file : fs::directory_iterator(staging)) names.push_back(file.filename());
    std::partition(names.begin(), names.end(),
                   [](const fs::path& name) { return name != training_state_file; });
    if (!options_.continues) set_aside(names);
    options_.continues = true;
    superseding_ = false;
    // If the current checkpoint is unconfirmed too, the last good one is kept already.
    if (unconfirmed && !exists(path_ / detail::previous_folder)) keep_previous(staging, names);
    for (const fs::path& name : names) fs::rename(staging / name, path_ / name);
    ::fsync(lock_.get());
  });
}

BERTH_OUT_OF_LINE void save_folder::staged(const writer& work) const {
  namespace fs = std::filesystem;
  const fs::path staging = path_ / ".saving";
  std::error_code ignored;
  const auto refuse = [&](const std::string& why) {
    fs::remove_all(staging, ignored);
    return file_error(detail::text(options_.name, ": cannot save into ", path_, ": ", why));
  };
  try {
    fs::remove_all(staging);
    fs::create_directory(staging);
    work(staging);
  } catch (const fs::filesystem_error& error) {
    throw refuse(error.code().message());
  } catch (const file_error& error) {
    throw refuse(error.what());
  } catch (const std::exception&) {
    fs::remove_all(staging, ignored);
    throw;
  }
  fs::remove_all(staging, ignored);
}

BERTH_OUT_OF_LINE void save_folder::keep_previous(
    const std::filesystem::path& staging, const std::vector<std::filesystem::path>& names) const {
  using namespace detail;
  const auto kept = staging / previous_folder;
  create_directory(kept);
  std::string list;
  for (const auto& name : names) {
    link_or_copy(path_ / name, kept / name);
    list += name.native() + '\n';
  }
  write_text(kept / unconfirmed_list, list);
  std::filesystem::rename(kept, path_ / previous_folder);
}

/// Moves away what `names` would replace, and what would make a loader take the wrong weights.
BERTH_OUT_OF_LINE void save_folder::set_aside(std::vector<std::filesystem::path> names) const {
  namespace fs = std::filesystem;
  // A checkpoint stays only if it is no earlier checkpoint, and nothing of it is replaced.
  const bool replaced = std::ranges::count(names, "config.json") > 0;
  if (exists(path_ / "config.json") && (replaced || exists(path_ / training_state_file))) {
    names.insert(names.end(), {"config.json", "model.safetensors", "model.safetensors.index.json"});
    names.insert(names.end(), companion_files.begin(), companion_files.end());
    for (const fs::path& file : fs::directory_iterator(path_)) {
      if (file.filename().native().starts_with("model-") && file.extension() == ".safetensors")
        names.push_back(file.filename());
    }
  }
  if (exists(path_ / "adapter_config.json") && !exists(path_ / "config.json"))
    names.insert(names.end(), companion_files.begin(), companion_files.end());
  names.insert(names.end(), {"adapter_config.json", "adapter_model.safetensors",
                             training_state_file, detail::reference_file, detail::previous_folder});
  const fs::path earlier = detail::first_free(path_ / "earlier-");
  for (const fs::path& name : names) {
    if (!exists(path_ / name)) continue;
    if (fs::create_directory(earlier) && options_.output != nullptr)
      *options_.output << detail::text("the checkpoint that was in ", path_, " is now in ", earlier,
                                       "\n");
    fs::rename(path_ / name, earlier / name);
  }
  fs::remove(path_ / detail::superseded_file);
}

}  // namespace berth
