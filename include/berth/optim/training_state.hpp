// A training checkpoint: trained weights and optimizer state, in one file that does not depend on
// the devices or the sharding.
//
// Format 1 is a safetensors file. Its metadata has `berth_format` and the caller's keys. For each
// parameter it has `weight.NAME` in float, and the optimizer's `first_moment.NAME` and
// `second_moment.NAME`, or `momentum.NAME`. `steps` counts AdamW's updates. `loss_scale` and
// `good_steps` are the loss scaler's, if there is one. The second parameter of one name is
// `NAME#2`; where a file lacks that, `NAME` serves for both.
#pragma once

#include <berth/io/safetensors.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/loss_scaler.hpp>
#include <berth/optim/sgd.hpp>

#include <map>

namespace berth {

/// A training checkpoint, open for reading; `save` writes one. Its `notes` are string metadata.
class training_state {
 public:
  using notes_type = std::map<std::string, std::string>;

  /// Saves an `adamw` or an `sgd`, with its parameters. Waits for the devices. If it throws, an
  /// earlier file at `path` is still whole.
  BERTH_LAZY static void save(const std::filesystem::path& path, const detail::optimizer& optimizer,
                              const notes_type& notes = {}) {
    write(path, optimizer, {}, {}, notes);
  }

  /// The same with a loss scaler.
  template <Device D>
  static void save(const std::filesystem::path& path, const detail::optimizer& optimizer,
                   const loss_scaler<D>& scaler, const notes_type& notes = {}) {
    using detail::access;
    write(path, optimizer, access::of(scaler.scale).value, access::of(scaler.good_steps).value,
          notes);
  }

  /// Reads the header. Throws a `file_error` for a damaged file, or one from a later berth.
  BERTH_LAZY explicit training_state(const std::filesystem::path& path);

  BERTH_LAZY bool has_note(const std::string& key) const { return file_.metadata().contains(key); }

  bool has_loss_scaler() const { return file_.contains("loss_scale"); }

  /// The metadata under `key`. Throws if there is none.
  BERTH_LAZY const std::string& note(const std::string& key) const;

  /// Overwrites the optimizer's parameters and state, wherever they now are. Throws, before it
  /// changes anything, unless the checkpoint has exactly these parameters.
  void restore(detail::optimizer& optimizer) const {
    require_match(optimizer);
    read_into(optimizer);
  }

  /// The same, and the loss scaler too. Throws if the checkpoint has none.
  template <Device D>
  void restore(detail::optimizer& optimizer, loss_scaler<D>& scaler) const {
    require_match(optimizer);
    require_scaler();
    auto scale = file_.load<float, D>("loss_scale");
    scaler.good_steps = file_.load<std::int64_t, D>("good_steps");
    scaler.scale = std::move(scale);
    read_into(optimizer);
  }

 private:
  friend class detail::stepper;

  /// All-gathers the entry of that index, which is sharded over ranks (ZeRO-1).
  using rank_gather = std::function<detail::array(std::size_t)>;

  static constexpr int version = 1;
  static constexpr const char* version_key = "berth_format";

  /// The name of `entry` in the file, or the name to report as missing.
  BERTH_LAZY std::string stored_as(const detail::state_entry& entry) const;

  /// The scaler's arrays may be absent.
  BERTH_LAZY static void write(const std::filesystem::path& path,
                               const detail::optimizer& optimizer, const detail::array& scale,
                               const detail::array& good_steps, const notes_type& notes,
                               const rank_gather& gather = {});

  BERTH_LAZY void require_match(const detail::optimizer& optimizer) const;

  BERTH_LAZY void require_scaler() const;

  BERTH_LAZY void read_into(detail::optimizer& optimizer) const;

  safetensors_file file_;
};

}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/optim/detail/training_state.inl>
#endif
