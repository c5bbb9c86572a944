// The folder that a run saves into, which never loses its last good checkpoint.
#pragma once

#include <berth/io/detail/file.hpp>

#include <functional>
#include <iosfwd>
#include <optional>
#include <vector>

namespace berth {

/// The name of a checkpoint's `training_state`.
inline constexpr const char* training_state_file = "training_state.safetensors";

/// How a `save_folder` treats an existing checkpoint, and names itself in messages.
struct save_folder_options {
  /// The run goes on from the checkpoint that is there, and may replace it. Otherwise that
  /// checkpoint is moved to `earlier-N/` when the first new one is written.
  bool continues = false;
  std::string name = "save_folder";  ///< starts its errors; a program gives its flag
  std::ostream* output = nullptr;    ///< is told when files are moved
};

/// One process at a time locks a folder, so in a job only rank 0 makes this.
class save_folder {
 public:
  /// Fills an empty folder with the files of a checkpoint.
  using writer = std::function<void(const std::filesystem::path&)>;

  /// Makes the folder, and throws now the `file_error` that saving would throw hours later.
  BERTH_LAZY explicit save_folder(std::filesystem::path path, save_folder_options options = {});

  const std::filesystem::path& path() const { return path_; }

  /// The training state to resume from: nothing if there is none, or if it is superseded.
  BERTH_LAZY static std::optional<std::filesystem::path> state_in(
      const std::filesystem::path& folder);

  /// Only when all files that `write` makes are on disk do they replace the earlier ones, each in
  /// one step, and the training state last. So a kill at any moment is safe. A folder that has gone
  /// missing is made again.
  BERTH_LAZY void save(const writer& write);

  /// The same, but the new checkpoint is unconfirmed: the previous one is kept until `confirm` or
  /// `fall_back`.
  BERTH_LAZY void save_on_trial(const writer& write);

  /// Confirms an unconfirmed checkpoint, and deletes the previous one.
  BERTH_LAZY void confirm();

  /// Moves the unconfirmed checkpoint to `failed/`, and puts the one before it back, if there was
  /// one. Returns false if no checkpoint is unconfirmed.
  BERTH_LAZY bool fall_back();

  /// Marks the checkpoint of an earlier run as not to be resumed. A new run calls it at its start,
  /// since it may be killed before it has a checkpoint of its own.
  BERTH_LAZY void supersede();

  /// Undoes `supersede`, for a run that ends before it has begun to train.
  BERTH_LAZY void reinstate() noexcept;

 private:
  BERTH_LAZY void open();
  BERTH_LAZY void replace(const writer& write, bool unconfirmed);
  BERTH_LAZY void staged(const writer& work) const;
  BERTH_LAZY void keep_previous(const std::filesystem::path& staging,
                                const std::vector<std::filesystem::path>& names) const;
  BERTH_LAZY void set_aside(std::vector<std::filesystem::path> names) const;

  std::filesystem::path path_;
  save_folder_options options_;
  detail::descriptor lock_{-1};
  bool superseding_ = false;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/train/detail/save_folder.inl>
#endif
