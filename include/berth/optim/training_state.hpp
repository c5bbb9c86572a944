// A run's trained weights and optimizer state, in one file that does not depend on the split.
//
// Format 1 is a safetensors file. Its metadata has `berth_format` and the caller's notes. For each
// parameter it has `weight.NAME`, `first_moment.NAME` and `second_moment.NAME` in float. `steps`
// counts the optimizer's updates, and `loss_scale` and `good_steps` are the loss scaler's.
#pragma once

#include <berth/io/safetensors.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/loss_scaler.hpp>

namespace berth {

class training_state {
 public:
  using notes_type = std::map<std::string, std::string>;

  /// Waits for the devices. If it throws, an earlier file at `path` is still whole.
  template <Device D>
  static void save(const std::filesystem::path& path, const adamw& optimizer,
                   const loss_scaler<D>& scaler, const notes_type& notes) {
    safetensors_writer writer;
    for (const auto& [key, value] : notes) writer.set_metadata(key, value);
    writer.set_metadata(version_key, detail::text(version));
    const auto all = detail::access::of(optimizer);
    for (auto entry = all.begin(); entry != all.end(); entry = all.upper_bound(entry->first)) {
      if (!entry->first.starts_with(rounded)) add_erased(writer, entry->first, entry->second);
    }
    writer.add("loss_scale", scaler.scale);
    writer.add("good_steps", scaler.good_steps);
    writer.save(path);
  }

  /// Reads the header. Throws a `file_error` for a damaged file, or one from a later berth.
  explicit training_state(const std::filesystem::path& path) : file_(path) {
    detail::require_of(path, note(version_key) == detail::text(version),
                       "this training state has format ", detail::printable(note(version_key)),
                       ", but this berth reads format ", version, "; update berth");
  }

  /// Throws if the save has no such note.
  const std::string& note(const std::string& key) const {
    const auto found = file_.metadata().find(key);
    detail::require_of(file_.path(), found != file_.metadata().end(),
                       "this is not a training state of this program: it has no '", key, "'");
    return found->second;
  }

  /// Overwrites the optimizer's parameters and state, wherever they now are. Throws, before it
  /// changes anything, unless the save has exactly these parameters.
  template <Device D>
  void restore(adamw& optimizer, loss_scaler<D>& scaler) const {
    using namespace detail;
    const auto all = access::of(optimizer);
    const auto stored_as = [](const std::string& name) {
      return name.starts_with(rounded) ? "weight." + name.substr(rounded.size()) : name;
    };
    for (const auto& [name, target] : all) {
      require_of(
          file_.path(),
          file_.contains(stored_as(name)) && file_.shape_of(stored_as(name)) == target.extents,
          "the save has no ", stored_as(name), " of shape ", target.extents,
          "; is it from another model?");
    }
    for (const std::string& name : file_.names()) {
      require_of(file_.path(), all.contains(name) || name == "loss_scale" || name == "good_steps",
                 "the save has ", printable(name),
                 ", which this run does not train; is it from another model?");
    }
    auto scale = file_.load<float, D>("loss_scale");
    scaler.good_steps = file_.load<std::int64_t, D>("good_steps");
    scaler.scale = std::move(scale);
    for (const auto& [name, target] : all)
      assign(target, load_erased(file_, stored_as(name), target.place(), target.type));
  }

 private:
  static constexpr int version = 1;
  static constexpr const char* version_key = "berth_format";
  static constexpr std::string_view rounded = "rounded.";

  safetensors_file file_;
};

}  // namespace berth
