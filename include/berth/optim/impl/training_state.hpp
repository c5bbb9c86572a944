// Writing, checking and reading a training state.
#pragma once

#include <berth/backend/map.hpp>
#include <berth/io/file.hpp>
#include <berth/optim/training_state.hpp>

namespace berth {

BERTH_OUT_OF_LINE training_state::training_state(const std::filesystem::path& path) : file_(path) {
  detail::require_of(path, note(version_key) == detail::text(version),
                     "this training state has format ", detail::printable(note(version_key)),
                     ", but this berth reads format ", version, "; update berth");
}

BERTH_OUT_OF_LINE const std::string& training_state::note(const std::string& key) const {
  const auto found = file_.metadata().find(key);
  detail::require_of(file_.path(), found != file_.metadata().end(),
                     "this is not a training state of this program: it has no '", key, "'");
  return found->second;
}

BERTH_OUT_OF_LINE std::string training_state::stored_as(std::string name) const {
  if (name.starts_with(rounded)) name = "weight." + name.substr(rounded.size());
  return file_.contains(name) ? name : name.substr(0, name.rfind('#'));
}

BERTH_OUT_OF_LINE void training_state::write(const std::filesystem::path& path,
                                             const adamw& optimizer, const detail::array& scale,
                                             const detail::array& good_steps,
                                             const notes_type& notes) {
  safetensors_writer writer;
  for (const auto& [key, value] : notes) writer.set_metadata(key, value);
  writer.set_metadata(version_key, detail::text(version));
  const auto all = detail::access::of(optimizer);
  for (auto entry = all.begin(); entry != all.end(); entry = all.upper_bound(entry->first)) {
    if (!entry->first.starts_with(rounded)) add_erased(writer, entry->first, entry->second);
  }
  add_erased(writer, "loss_scale", scale);
  add_erased(writer, "good_steps", good_steps);
  writer.save(path);
}

BERTH_OUT_OF_LINE void training_state::require_match(const adamw& optimizer) const {
  using namespace detail;
  const auto all = access::of(optimizer);
  for (const auto& [name, target] : all) {
    require_of(file_.path(),
               file_.contains(stored_as(name)) && file_.shape_of(stored_as(name)) == target.extents,
               "the save has no ", stored_as(name), " of shape ", target.extents,
               "; is it from another model?");
  }
  for (const std::string& name : file_.names()) {
    require_of(file_.path(), all.contains(name) || name == "loss_scale" || name == "good_steps",
               "the save has ", printable(name),
               ", which this run does not train; is it from another model?");
  }
}

BERTH_OUT_OF_LINE void training_state::read_into(adamw& optimizer) const {
  for (const auto& [name, target] : detail::access::of(optimizer))
    assign(target, load_erased(file_, stored_as(name), target.place(), target.type));
}

}  // namespace berth
