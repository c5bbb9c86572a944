// A run's trained weights and optimizer state, in one file that does not depend on the split.
//
// Format 1 is a safetensors file. Its metadata has `berth_format` and the caller's notes. For each
// parameter it has `weight.NAME`, `first_moment.NAME` and `second_moment.NAME` in float. `steps`
// counts the optimizer's updates, and `loss_scale` and `good_steps` are the loss scaler's. The
// second parameter of one name is `NAME#2`; where a file lacks that, `NAME` serves for both.
#pragma once

#include <berth/io/safetensors.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/loss_scaler.hpp>

namespace berth {

/// A saved state, open for reading; `save` writes one.
class training_state {
 public:
  using notes_type = std::map<std::string, std::string>;

  /// Waits for the devices. If it throws, an earlier file at `path` is still whole.
  template <Device D>
  static void save(const std::filesystem::path& path, const adamw& optimizer,
                   const loss_scaler<D>& scaler, const notes_type& notes) {
    using detail::access;
    write(path, optimizer, access::of(scaler.scale).value, access::of(scaler.good_steps).value,
          notes);
  }

  /// Reads the header. Throws a `file_error` for a damaged file, or one from a later berth.
  explicit training_state(const std::filesystem::path& path);

  bool has_note(const std::string& key) const { return file_.metadata().contains(key); }

  /// Throws if the save has no such note.
  const std::string& note(const std::string& key) const;

  /// Overwrites the optimizer's parameters and state, wherever they now are. Throws, before it
  /// changes anything, unless the save has exactly these parameters.
  template <Device D>
  void restore(adamw& optimizer, loss_scaler<D>& scaler) const {
    require_match(optimizer);
    auto scale = file_.load<float, D>("loss_scale");
    scaler.good_steps = file_.load<std::int64_t, D>("good_steps");
    scaler.scale = std::move(scale);
    read_into(optimizer);
  }

 private:
  static constexpr int version = 1;
  static constexpr const char* version_key = "berth_format";
  static constexpr std::string_view rounded = "rounded.";

  std::string stored_as(std::string name) const;

  static void write(const std::filesystem::path& path, const adamw& optimizer,
                    const detail::array& scale, const detail::array& good_steps,
                    const notes_type& notes);

  void require_match(const adamw& optimizer) const;

  void read_into(adamw& optimizer) const;

  safetensors_file file_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/impl/training_state.hpp>
#endif
